// A compact file's coarse table. Most of its codes are the fine table's, rounded, so only the others are stored.
//
//   ends     uint32[rows]: where each row's changes end
//   changes  a byte each: twice the columns from the change before, plus 1 to lower that code by one or 0 to raise it
#pragma once

#include <algorithm>
#include <cmath>

#include "core/stored_matrix.h"

namespace qwen {

class DerivedCodes {
 public:
  // The coarse table's `codes` is the offset of the changes.
  DerivedCodes(const MatrixSpec& coarse, Index ends, const MatrixSpec& fine, const WeightFile& file)
      : spec_(coarse), file_(file), fine_(fine, file), ends_(file.Bytes(ends, coarse.rows * kWordBytes)) {
    Require(fine.bits > 4 && fine.block == coarse.block && coarse.bits % 4 == 0,
            "codes of {} bits cannot be derived from {} bits in blocks of {}", coarse.bits, fine.bits, fine.block);
  }

  // As an ordinary file has them. Valid until this thread asks for another row.
  [[nodiscard]] const uint8_t* Row(const StoredMatrix& coarse, Index row) const {
    thread_local Scratch<uint8_t> space;
    uint8_t* codes = space.Take(spec_.columns);
    for (Index block = 0; block < spec_.blocks(); ++block) Round(coarse, row, block, codes + block * spec_.block);
    const Index begin = row > 0 ? End(row - 1) : 0, count = End(row) - begin;
    const uint8_t* changes = file_.Bytes(spec_.codes + begin, count);
    for (Index index = 0, column = 0; index < count; ++index) {
      column += changes[index] / 2;
      Require(column < spec_.columns, "a change to row {} lies past its {} columns", row, spec_.columns);
      codes[column] += 1 - changes[index] % 2 * 2;
    }
    const Index pairs = spec_.bits == 4 ? spec_.columns / 2 : 0;
    for (Index pair = 0; pair < pairs; ++pair) codes[pair] = codes[2 * pair] | codes[2 * pair + 1] << 4;
    return codes;  // NOLINT(clang-analyzer-cplusplus.NewDelete): Clang 14 takes `space` for a plain local
  }

  void Release() const {
    fine_.Release();
    file_.Release(file_.Bytes(spec_.codes, End(spec_.rows - 1)), End(spec_.rows - 1));
  }

 private:
  // In integers, so that every processor and the exporter round alike.
  void Round(const StoredMatrix& coarse, Index row, Index block, uint8_t* out) const {
    constexpr int kShift = 16;
    constexpr float kLargestRatio = 16;
    const float ratio = fine_.Scale(row, block) / coarse.Scale(row, block);
    const auto factor = static_cast<int>(std::abs(ratio) <= kLargestRatio ? std::lrint(ratio * (1 << kShift)) : 0);
    uint8_t space[kLargestBlock];
    const auto [fine, zero] = fine_.Bytes(row, block, space);
    const int start = (coarse.Zero(row, block) << kShift) + (1 << (kShift - 1)) - zero * factor;
    const int lowest = (1 << (spec_.bits - 1)) - (1 << (spec_.used_bits - 1));
    const int highest = lowest + (1 << spec_.used_bits) - 1;
    for (Index i = 0, count = spec_.block; i < count; ++i)
      out[i] = std::clamp((fine[i] * factor + start) >> kShift, lowest, highest);
  }

  [[nodiscard]] Index End(Index row) const {
    uint32_t end = 0;
    std::memcpy(&end, ends_ + row * kWordBytes, sizeof end);
    return end;
  }

  MatrixSpec spec_;
  WeightFile file_;
  StoredMatrix fine_;
  const uint8_t* ends_;
};

}  // namespace qwen
