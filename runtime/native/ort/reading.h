// Attributes and tensors that several operators take.
#pragma once

#include <optional>
#include <string>

#include "core/spans.h"
#include "core/stored_matrix.h"
#include "ort/operators.h"

namespace qwen {

inline MatrixSpec MatrixOf(const Node& node, const std::string& prefix = "") {
  const auto get = [&](const char* name) { return node.Integer(prefix + name); };
  return MatrixSpec{get("rows"),   get("columns"), get("bits"),  get("block"),     get("codes"),
                    get("scales"), get("zeros"),   get("order"), get("used_bits"), get("turned") != 0}
      .Checked();
}

inline Tensor<const float> RowsOf(const Call& call, size_t input, Index width, std::optional<Index> rows = {}) {
  const auto tensor = call.Input<const float>(input);
  Require(tensor.columns == width && tensor.rows <= kLargestDimension && tensor.rows == rows.value_or(tensor.rows),
          "an input has the wrong shape");
  return tensor;
}

inline Spans SpansOf(const Call& call, size_t input) {
  const auto tensor = call.Input<const int32_t>(input);
  Require(tensor.columns * sizeof(int32_t) == sizeof(Span), "spans must have four columns");
  return {reinterpret_cast<const Span*>(tensor.data), tensor.rows};
}

template <typename Kind>
std::unique_ptr<Operator> Make(const Node& node) {
  return std::make_unique<Kind>(node);
}

}  // namespace qwen
