// What an operator sees of ONNX Runtime: its node's attributes, and one call's tensors and threads. Failures throw.
#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "core/common.h"
#include "core/recorder.h"
#include "core/thread_pool.h"
#include "ort/api.h"

namespace qwen {

void Check(const ort::Functions& api, ort::Status* status);

// The session's config entries, each with the prefix "qwen_onnx.". docs/kernels.md lists them.
struct SessionSettings {
  const Kernels* kernels;
  Element cache_type;
  Index terms;  // of activations
  bool weights_are_mapped;
  bool streamed;                       // experts are repacked for each call, and not kept
  Index threads;                       // of the library's own; with 0, it uses ONNX Runtime's
  std::chrono::microseconds patience;  // of those, before they sleep
  std::string record;                  // the Recorder's file, if any
};

class Node {
 public:
  Node(const ort::Functions& api, const ort::KernelInfo* info, const char* type)
      : api_(api), info_(info), type_(type) {}

  [[nodiscard]] const char* type() const { return type_; }
  [[nodiscard]] Index Integer(const std::string& name) const;
  [[nodiscard]] float Real(const char* name) const;
  [[nodiscard]] std::vector<float> Reals(const char* name) const;
  [[nodiscard]] SessionSettings Settings() const;

 private:
  [[nodiscard]] std::string Entry(const std::string& key, const char* fallback) const;

  const ort::Functions& api_;
  const ort::KernelInfo* info_;
  const char* type_;
};

// A matrix, or a vector as one column.
template <typename Value>
struct Tensor {
  Value* data;
  Index rows, columns;
};

class Call {
 public:
  // The pool and the recorder may be null.
  Call(const ort::Functions& api, ort::KernelContext* context, const Kernels& kernels, ThreadPool* pool,
       Recorder* recorder);

  [[nodiscard]] bool Has(size_t input) const { return Find(input) != nullptr; }

  // ONNX Runtime has checked the element's type.
  template <typename Value>
  [[nodiscard]] Tensor<Value> Input(size_t index) const {
    const Tensor<void> tensor = UntypedInput(index);
    return {static_cast<Value*>(tensor.data), tensor.rows, tensor.columns};
  }

  template <typename Value = float>
  [[nodiscard]] Value* Output(size_t index, Index rows, Index columns) const {
    return static_cast<Value*>(UntypedOutput(index, rows, columns));
  }

  [[nodiscard]] const Machine& machine() const { return machine_; }

 private:
  [[nodiscard]] const ort::Value* Find(size_t input) const;
  [[nodiscard]] Tensor<void> UntypedInput(size_t index) const;
  [[nodiscard]] void* UntypedOutput(size_t index, Index rows, Index columns) const;
  void RunInParallel(Index count, const Task& task) const;

  const ort::Functions& api_;
  ort::KernelContext* context_;
  ThreadPool* pool_;
  Machine machine_;
};

}  // namespace qwen
