#include "ort/node.h"

#include <exception>
#include <mutex>

#include "kernels/select.h"

namespace qwen {
namespace {

constexpr Index kExactTerms = 3;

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

// An exception must not pass through ONNX Runtime's threads.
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
  return {.kernels = KernelsNamed(Entry("instruction_set", "best")),
          .cache_type = ElementNamed(Entry("cache_type", "fp16")),
          .terms = Entry("exact", "0") == "1" ? kExactTerms : 1,
          .weights_are_mapped = Entry("weights_are_mapped", "0") == "1",
          .streamed = Entry("streamed", "0") == "1"};
}

std::string Node::Entry(const std::string& key, const char* fallback) const {
  ort::KeyValuePairs* entries = nullptr;
  Check(api_, api_.KernelInfo_GetConfigEntries(info_, &entries));
  const std::unique_ptr<ort::KeyValuePairs, void (*)(ort::KeyValuePairs*)> owner(entries, api_.ReleaseKeyValuePairs);
  const char* value = api_.GetKeyValue(entries, ("qwen_onnx." + key).c_str());
  return value != nullptr ? value : fallback;
}

Call::Call(const ort::Functions& api, ort::KernelContext* context, const Kernels& kernels)
    : api_(api), context_(context), machine_{kernels, [this](Index count, const Task& task) {
                                               RunInParallel(count, task);
                                             }} {}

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
  ort::TensorInfo* info = nullptr;
  Check(api_, api_.GetTensorTypeAndShape(value, &info));
  const std::unique_ptr<ort::TensorInfo, void (*)(ort::TensorInfo*)> owner(info, api_.ReleaseTensorTypeAndShapeInfo);
  size_t rank = 0;
  Check(api_, api_.GetDimensionsCount(info, &rank));
  Require(rank == 1 || rank == 2, "input {} must have one or two dimensions, not {}", index, rank);
  int64_t shape[] = {1, 1};
  Check(api_, api_.GetDimensions(info, shape, rank));
  void* data = nullptr;
  Check(api_, api_.GetTensorMutableData(value, &data));
  return {data, shape[0], shape[1]};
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
  // With no batch size, each thread takes a run of neighbouring tasks, and then helps the others with theirs.
  Loop loop{task, {}, {}};
  Check(api_, api_.KernelContext_ParallelFor(context_, Loop::Run, count, 0, &loop));
  if (loop.error) std::rethrow_exception(loop.error);
}

}  // namespace qwen
