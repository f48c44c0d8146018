#include "ort/node.h"

#include <charconv>
#include <memory>

#include "kernels/select.h"

namespace qwen {
namespace {

constexpr Index kExactTerms = 3, kMostThreads = 1024;
// Gaps that the library's threads spin through.
constexpr std::chrono::microseconds kWithinStep{50}, kBetweenSteps{2000};

const Kernels* KernelsNamed(const std::string& name) {
  static const std::vector<const Kernels*> usable = UsableKernels();
  for (const Kernels* kernels : usable) {
    if (name == "best" || name == kernels->name) return kernels;
  }
  throw std::invalid_argument("this processor or build has no instruction set " + name);
}

Element ElementNamed(const std::string& name) {
  if (name == "fp32") return Element::kFloat;
  if (name == "fp16") return Element::kHalf;
  if (name == "int8") return Element::kInt8;
  throw std::invalid_argument("the cache type must be fp32, fp16 or int8, not " + name);
}

Index ThreadCount(const std::string& text) {
  Index count = -1;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, count).ptr == end && count >= 0 && count <= kMostThreads) return count;
  throw std::invalid_argument("threads must be from 0 to " + std::to_string(kMostThreads) + ", not " + text);
}

}  // namespace

void Check(const ort::Functions& api, ort::Status* status) {
  if (status == nullptr) return;
  const std::string message = api.GetErrorMessage(status);
  api.ReleaseStatus(status);
  throw std::invalid_argument(message);
}

Node Node::Inner(Index number) const {
  Node inner = *this;
  inner.prefix_ = std::to_string(number) + ".";
  const std::vector<char> type = inner.Array(api_.KernelInfoGetAttribute_string, "type");
  inner.type_ = type.data();
  return inner;
}

Index Node::Integer(const std::string& name) const {
  int64_t value = 0;
  Check(api_, api_.KernelInfoGetAttribute_int64(info_, (prefix_ + name).c_str(), &value));
  return value;
}

Index Node::Integer(const std::string& name, Index fallback) const {
  int64_t value = 0;
  ort::Status* missing = api_.KernelInfoGetAttribute_int64(info_, (prefix_ + name).c_str(), &value);
  if (missing == nullptr) return value;
  api_.ReleaseStatus(missing);
  return fallback;
}

float Node::Real(const char* name) const {
  float value = 0;
  Check(api_, api_.KernelInfoGetAttribute_float(info_, (prefix_ + name).c_str(), &value));
  return value;
}

SessionSettings Node::Settings() const {
  const auto own = [this](const std::string& key, const char* fallback) { return Entry("qwen_onnx." + key, fallback); };
  auto patience = Entry("session.force_spinning_stop", "0") == "1" ? kWithinStep : kBetweenSteps;
  if (Entry("session.intra_op.allow_spinning", "1") == "0") patience = {};
  return {.kernels = KernelsNamed(own("instruction_set", "best")),
          .cache_type = ElementNamed(own("cache_type", "fp16")),
          .terms = own("exact", "0") == "1" ? kExactTerms : 1,
          .weights_are_mapped = own("weights_are_mapped", "0") == "1",
          .streamed = own("streamed", "0") == "1",
          .threads = ThreadCount(own("threads", "0")),
          .patience = patience,
          .record = own("record", "")};
}

std::string Node::Entry(const std::string& key, const char* fallback) const {
  ort::KeyValuePairs* entries = nullptr;
  Check(api_, api_.KernelInfo_GetConfigEntries(info_, &entries));
  const std::unique_ptr<ort::KeyValuePairs, void (*)(ort::KeyValuePairs*)> owner(entries, api_.ReleaseKeyValuePairs);
  const char* value = api_.GetKeyValue(entries, key.c_str());
  return value != nullptr ? value : fallback;
}

}  // namespace qwen
