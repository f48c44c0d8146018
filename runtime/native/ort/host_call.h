// One call from ONNX Runtime: its tensors, and its threads or the library's.
#pragma once

#include "core/thread_pool.h"
#include "ort/call.h"

namespace qwen {

class HostCall : public Tensors {
 public:
  // With no pool, it uses ONNX Runtime's.
  HostCall(const ort::Functions& api, ort::KernelContext* context, const Kernels& kernels, ThreadPool* pool);

  [[nodiscard]] bool Has(size_t input) const override { return Find(input) != nullptr; }
  [[nodiscard]] AnyTensor Input(size_t index) const override;
  [[nodiscard]] void* Output(size_t index, ort::Type type, Index rows, Index columns) const override;

  [[nodiscard]] const Machine& machine() const { return machine_; }

 private:
  [[nodiscard]] const ort::Value* Find(size_t input) const;
  [[nodiscard]] AnyTensor Describe(const ort::Value* value, size_t index) const;
  void RunInParallel(Index count, const Task& task) const;

  const ort::Functions& api_;
  ort::KernelContext* context_;
  ThreadPool* pool_;
  Machine machine_;
};

}  // namespace qwen
