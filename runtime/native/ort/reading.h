// Attributes and tensors that several operators take.
#pragma once

#include <algorithm>
#include <optional>
#include <string>

#include "core/packed_matrix.h"
#include "core/spans.h"
#include "ort/operators.h"

namespace qwen {

inline MatrixSpec QuantizedOf(const Node& node, const std::string& prefix = "") {
  const auto get = [&](const char* name) { return node.Integer(prefix + name); };
  const MatrixSpec spec{.rows = get("rows"),
                        .columns = get("columns"),
                        .bits = get("bits"),
                        .block = get("block"),
                        .codes = get("codes"),
                        .scales = get("scales"),
                        .zeros = get("zeros"),
                        .order = get("order"),
                        .used_bits = get("used_bits"),
                        .turned = get("turned") != 0,
                        .short_scales = node.Integer(prefix + "short_scales", 0) != 0};
  return spec.Checked();
}

inline FloatSpec FloatsOf(const Node& node, const std::string& prefix) {
  const auto get = [&](const char* name) { return node.Integer(prefix + name); };
  FloatSpec spec{.rows = get("rows"),
                 .columns = get("columns"),
                 .values = get("values"),
                 .transposed = get("transposed") != 0,
                 .stored = static_cast<FloatForm>(get("stored")),
                 .held = static_cast<FloatForm>(get("held")),
                 .high_bytes = {}};
  if (spec.held == FloatForm::kIndexed) {
    const std::vector<Index> table = node.Integers(prefix + "high_bytes");
    Require(table.size() == kHighBytes, "a table of high bytes has 16 entries, not {}", table.size());
    std::copy(table.begin(), table.end(), spec.high_bytes.begin());
  }
  return spec.Checked();
}

inline AnySpec MatrixOf(const Node& node, const std::string& prefix = "") {
  if (node.Integer(prefix + "values", kAbsent) != kAbsent) return FloatsOf(node, prefix);
  return QuantizedOf(node, prefix);
}

inline Tensor<const float> RowsOf(const Call& call, size_t input, Index width, std::optional<Index> rows = {}) {
  const auto tensor = call.Input<const float>(input);
  const Index wanted = rows.value_or(std::min(tensor.rows, kLargestDimension));
  Require(tensor.rows == wanted && tensor.columns == width, "input {} has the wrong shape: {} x {}, not {} x {}", input,
          tensor.rows, tensor.columns, wanted, width);
  return tensor;
}

inline Spans SpansOf(const Call& call, size_t input) {
  const auto tensor = call.Input<const int32_t>(input);
  Require(tensor.columns * sizeof(int32_t) == sizeof(Span), "spans must have four columns, not {}", tensor.columns);
  return {reinterpret_cast<const Span*>(tensor.data), tensor.rows};
}

template <typename Kind>
std::unique_ptr<Runnable> Make(const Node& node) {
  return std::make_unique<Kind>(node);
}

}  // namespace qwen
