// The two optional inputs by which a product takes adapters. runners/native/one_node.py gives a graph these.
#pragma once

#include <optional>

#include "core/adapters.h"
#include "core/packed_matrix.h"
#include "ort/call.h"
#include "ort/node.h"

namespace qwen {

class AdaptedMatrix : public PackedMatrix {
 public:
  AdaptedMatrix(const Node& node, const AnySpec& spec, Gating gating)
      : PackedMatrix(spec, gating),
        number_(node.Integer("adapted", kAbsent)),
        takes_floats_(std::holds_alternative<FloatSpec>(spec)) {}

  // Into output 0.
  void Apply(const Call& call, const RowSource& row_of, Index count, Index terms) const {
    std::optional<LowRank> adapters;
    if (call.Has(kPool)) {
      const auto pool = call.Input<const uint8_t>(kPool);
      const auto spans = call.Input<const int64_t>(kSpans);
      Require(spans.columns * sizeof(int64_t) == sizeof(AdapterSpan) && number_ >= 0 && number_ < kLargestDimension,
              "adapters need spans of three columns and a matrix's number, not {} and {}", spans.columns, number_);
      adapters.emplace(WeightFile(pool.data, pool.rows * pool.columns, false),
                       LowRank::Matrix{number_, rows(), inputs(), takes_floats_},
                       LowRank::Inputs{reinterpret_cast<const AdapterSpan*>(spans.data), spans.rows, count});
    }
    Multiply(call.machine(), row_of, count, terms, call.Output(0, count, outputs()), adapters ? &*adapters : nullptr);
  }

 private:
  enum Inputs { kPool = 3, kSpans };

  Index number_;
  bool takes_floats_;
};

}  // namespace qwen
