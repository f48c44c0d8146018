// What an operator is given in one call: its tensors, and the machine. Failures throw.
#pragma once

#include "core/common.h"
#include "ort/api.h"

namespace qwen {

// A matrix, or a vector as one column.
template <typename Value>
struct Tensor {
  Value* data;
  Index rows, columns;
};

struct AnyTensor : Tensor<void> {
  ort::Type type;
};

// A node's inputs and outputs. ONNX Runtime holds them, or a Graph.
class Tensors {
 public:
  virtual ~Tensors() = default;
  [[nodiscard]] virtual bool Has(size_t input) const = 0;
  [[nodiscard]] virtual AnyTensor Input(size_t index) const = 0;
  [[nodiscard]] virtual void* Output(size_t index, ort::Type type, Index rows, Index columns) const = 0;
};

class Call {
 public:
  Call(const Tensors& tensors, const Machine& machine) : tensors_(tensors), machine_(machine) {}

  [[nodiscard]] bool Has(size_t input) const { return tensors_.Has(input); }

  template <typename Value>
  [[nodiscard]] Tensor<Value> Input(size_t index) const {
    const AnyTensor tensor = tensors_.Input(index);
    Require(tensor.type == TypeOf(Value{}), "input {} has the element type {}, not {}", index, tensor.type,
            TypeOf(Value{}));
    return {static_cast<Value*>(tensor.data), tensor.rows, tensor.columns};
  }

  template <typename Value = float>
  [[nodiscard]] Value* Output(size_t index, Index rows, Index columns) const {
    return static_cast<Value*>(tensors_.Output(index, TypeOf(Value{}), rows, columns));
  }

  [[nodiscard]] const Machine& machine() const { return machine_; }

 private:
  static ort::Type TypeOf(float /*value*/) { return ort::kFloat; }
  static ort::Type TypeOf(uint8_t /*value*/) { return ort::kUint8; }
  static ort::Type TypeOf(int32_t /*value*/) { return ort::kInt32; }
  static ort::Type TypeOf(int64_t /*value*/) { return ort::kInt64; }

  const Tensors& tensors_;
  const Machine& machine_;
};

}  // namespace qwen
