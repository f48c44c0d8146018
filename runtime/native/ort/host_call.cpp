#include "ort/host_call.h"

#include <exception>
#include <mutex>

#include "ort/node.h"

namespace qwen {
namespace {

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

HostCall::HostCall(const ort::Functions& api, ort::KernelContext* context, const Kernels& kernels, ThreadPool* pool)
    : api_(api), context_(context), pool_(pool), machine_{kernels, {}} {
  machine_.run = [this](Index count, const Task& task) { RunInParallel(count, task); };
  if (pool != nullptr) machine_.will_read = [pool](Extent weights) { pool->WillRead(weights); };
}

AnyTensor HostCall::Input(size_t index) const {
  const ort::Value* value = Find(index);
  Require(value != nullptr, "input {} is missing", index);
  return Describe(value, index);
}

void* HostCall::Output(size_t index, ort::Type type, Index rows, Index columns) const {
  const int64_t shape[] = {rows, columns};
  ort::Value* value = nullptr;
  Check(api_, api_.KernelContext_GetOutput(context_, index, shape, 2, &value));
  Require(value != nullptr, "output {} is missing", index);
  const AnyTensor tensor = Describe(value, index);
  Require(tensor.type == type, "output {} has the element type {}, not {}", index, tensor.type, type);
  return tensor.data;
}

const ort::Value* HostCall::Find(size_t input) const {
  size_t count = 0;
  Check(api_, api_.KernelContext_GetInputCount(context_, &count));
  const ort::Value* value = nullptr;
  if (input < count) Check(api_, api_.KernelContext_GetInput(context_, input, &value));
  return value;
}

AnyTensor HostCall::Describe(const ort::Value* value, size_t index) const {
  ort::Type type{};
  const int64_t* shape = nullptr;
  size_t rank = 0;
  Check(api_, api_.GetTensorElementTypeAndShapeDataReference(value, &type, &shape, &rank));
  Require(rank == 1 || rank == 2, "input {} must have one or two dimensions, not {}", index, rank);
  void* data = nullptr;
  Check(api_, api_.GetTensorMutableData(value, &data));
  return {{data, shape[0], rank == 2 ? shape[1] : 1}, type};
}

void HostCall::RunInParallel(Index count, const Task& task) const {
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
