#include "ort/node.h"

#include <charconv>
#include <exception>
#include <mutex>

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

// An exception must not pass through a pool's threads.
struct Loop {
  const Task& task;
  std::once_flag failed;
  std::exception_ptr error;

  static void Run(void* loop, size_t index) {
    Loop& self = *static_cast<Loop*>(loop);
    try {
      self.task(static_cast<Index>(index));
    } catch (...) {
      std::call_once(self.failed, [&] { self.error = std::current_exception(); });
    }
  }
};

}  // namespace

void Check(const ort::Functions& api, ort::Status* status) {
  if (status == nullptr) return;
  const std::string message = api.GetErrorMessage(status);
  api.ReleaseStatus(status);
  throw std::invalid_argument(message);
}

Index Node::Integer(const std::string& name) const {
  int64_t value = 0;
  Check(api_, api_.KernelInfoGetAttribute_int64(info_, name.c_str(), &value));
  return value;
}

float Node::Real(const char* name) const {
  float value = 0;
  Check(api_, api_.KernelInfoGetAttribute_float(info_, name, &value));
  return value;
}

std::vector<float> Node::Reals(const char* name) const {
  size_t size = 0;
  Check(api_, api_.KernelInfoGetAttributeArray_float(info_, name, nullptr, &size));
  std::vector<float> values(size);
  Check(api_, api_.KernelInfoGetAttributeArray_float(info_, name, values.data(), &size));
  return values;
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

Call::Call(const ort::Functions& api, ort::KernelContext* context, const Kernels& kernels, ThreadPool* pool,
           Recorder* recorder)
    : api_(api), context_(context), pool_(pool), machine_{kernels, {}} {
  const auto run = [this](Index count, const Task& task) { RunInParallel(count, task); };
  machine_.run = run;
  if (recorder != nullptr) machine_.run = [=](Index count, const Task& task) { recorder->Record(run, count, task); };
  if (pool != nullptr) machine_.will_read = [pool](Extent weights) { pool->WillRead(weights); };
}

const ort::Value* Call::Find(size_t input) const {
  size_t count = 0;
  Check(api_, api_.KernelContext_GetInputCount(context_, &count));
  const ort::Value* value = nullptr;
  if (input < count) Check(api_, api_.KernelContext_GetInput(context_, input, &value));
  return value;
}

Tensor<void> Call::UntypedInput(size_t index) const {
  const ort::Value* value = Find(index);
  Require(value != nullptr, "input {} is missing", index);
  ort::Type type{};
  const int64_t* shape = nullptr;
  size_t rank = 0;
  Check(api_, api_.GetTensorElementTypeAndShapeDataReference(value, &type, &shape, &rank));
  Require(rank == 1 || rank == 2, "input {} must have one or two dimensions, not {}", index, rank);
  void* data = nullptr;
  Check(api_, api_.GetTensorMutableData(value, &data));
  return {data, shape[0], rank == 2 ? shape[1] : 1};
}

void* Call::UntypedOutput(size_t index, Index rows, Index columns) const {
  const int64_t shape[] = {rows, columns};
  ort::Value* value = nullptr;
  Check(api_, api_.KernelContext_GetOutput(context_, index, shape, 2, &value));
  Require(value != nullptr, "output {} is missing", index);
  void* data = nullptr;
  Check(api_, api_.GetTensorMutableData(value, &data));
  return data;
}

void Call::RunInParallel(Index count, const Task& task) const {
  if (count == 1) task(0);
  if (count <= 1) return;
  Loop loop{task, {}, {}};
  if (pool_ != nullptr) {
    pool_->Run(count, [&loop](Index number) { Loop::Run(&loop, number); });
  } else {
    // With no batch size, each thread takes a run of neighbouring tasks, and then helps the others with theirs.
    Check(api_, api_.KernelContext_ParallelFor(context_, Loop::Run, count, 0, &loop));
  }
  if (loop.error) std::rethrow_exception(loop.error);
}

}  // namespace qwen
