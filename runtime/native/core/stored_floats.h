// An unquantized matrix as the data file has it: [rows][columns], or [columns][rows] if it is transposed.
#pragma once

#include <array>
#include <cstring>

#include "core/memory.h"
#include "kernels/bfloat16.h"
#include "kernels/float16.h"

namespace qwen {

struct FloatSpec {
  Index rows, columns, values;  // the last is an offset
  bool transposed;
  FloatForm stored;
  FloatForm held;                              // in memory; the exporter picks the narrowest that loses nothing
  std::array<uint8_t, kHighBytes> high_bytes;  // for the indexed form

  [[nodiscard]] const FloatSpec& Checked() const {
    Require(IsDimension(rows) && IsDimension(columns), "a matrix of {} x {} is out of range", rows, columns);
    Require(stored >= FloatForm::kFloat32 && stored < FloatForm::kIndexed && held >= FloatForm::kFloat32 &&
                held <= FloatForm::kIndexed,
            "floats cannot be stored in form {} and held in form {}", stored, held);
    return *this;
  }
};

class StoredFloats {
 public:
  StoredFloats(const FloatSpec& spec, const WeightFile& file)
      : spec_(spec.Checked()),
        file_(file),
        value_bytes_(spec.stored == FloatForm::kFloat32 ? sizeof(float) : sizeof(uint16_t)),
        values_(file.Bytes(spec.values, spec.rows * spec.columns * value_bytes_)) {}

  // `count` values that are neighbours in the file: along a row, or down a column if it is transposed.
  void ReadRun(Index row, Index column, Index count, float* out) const {
    const uint8_t* run = At(row, column);
    if (spec_.stored == FloatForm::kFloat32) {
      std::memcpy(out, run, count * sizeof(float));
    } else if (spec_.stored == FloatForm::kBfloat16) {
      for (Index i = 0; i < count; ++i) out[i] = FromBfloat16(HalfAt(run, i));
    } else {
      for (Index i = 0; i < count; ++i) out[i] = FromFloat16(HalfAt(run, i));
    }
  }

  // Of a table.
  void ReadRow(Index row, float* out) const {
    Require(!spec_.transposed, "a table cannot be transposed");
    Require(row >= 0 && row < spec_.rows, "token id {} is outside the vocabulary of {}", row, spec_.rows);
    ReadRun(row, 0, spec_.columns, out);
  }

  void Release() const { file_.Release(values_, spec_.rows * spec_.columns * value_bytes_); }

 private:
  [[nodiscard]] const uint8_t* At(Index row, Index column) const {
    return values_ + (spec_.transposed ? column * spec_.rows + row : row * spec_.columns + column) * value_bytes_;
  }

  static uint16_t HalfAt(const uint8_t* run, Index index) {
    uint16_t half = 0;
    std::memcpy(&half, run + index * sizeof half, sizeof half);
    return half;
  }

  FloatSpec spec_;
  WeightFile file_;
  Index value_bytes_;
  const uint8_t* values_;
};

}  // namespace qwen
