// A quantized matrix as the data file has it, which is how MatMulNBits reads it.
//
//   codes    uint8[rows][columns * bits / 8], low nibble first
//   scales   float[rows][blocks], or their upper halves if they are short
//   zeros    uint8[rows][blocks * bits / 8, rounded up]; absent if all are the middle code
//   order    int32[columns]: the input that each column takes; absent if it takes its own
//
// 5- and 6-bit codes are stored in 8 bits, around the middle code, or in a compact file end to end, low bits first.
// A turned matrix takes its inputs through Hadamard.
#pragma once

#include <cstring>

#include "core/common.h"
#include "core/memory.h"
#include "core/narrow_codes.h"

namespace qwen {

constexpr Index kLargestBlock = 256;

struct MatrixSpec {
  Index rows, columns, bits, block;
  Index codes, scales, zeros, order;  // offsets
  Index used_bits;
  bool turned, short_scales;

  [[nodiscard]] const MatrixSpec& Checked() const {
    Require(IsDimension(rows) && IsDimension(columns), "a matrix of {} x {} is out of range", rows, columns);
    Require(bits == 4 || bits == 8 || ((bits == 5 || bits == 6) && zeros == kAbsent),
            "bits must be 4 or 8, or 5 or 6 with no zero points, not {}", bits);
    Require(used_bits == bits || (bits == 8 && (used_bits == 5 || used_bits == 6) && zeros == kAbsent),
            "fewer bits than are stored must be 5 or 6 of 8, with no zero points, not {} of {}", used_bits, bits);
    Require(block >= kWidestLanes && block <= kLargestBlock && (block & (block - 1)) == 0 && columns % block == 0,
            "a block must be a power of two from 16 to 256 that divides a row of {}, not {}", columns, block);
    return *this;
  }
  [[nodiscard]] Index blocks() const { return columns / block; }
};

class StoredMatrix {
 public:
  StoredMatrix(const MatrixSpec& spec, const WeightFile& file, bool has_codes = true)
      : spec_(spec.Checked()),
        file_(file),
        row_bytes_(has_codes ? spec.columns * spec.bits / 8 : 0),
        scale_bytes_(spec.blocks() * (spec.short_scales ? 2 : 4)),
        zero_bytes_(DivideUp(spec.blocks() * spec.bits, 8)),
        codes_(file.Bytes(spec.codes, spec.rows * row_bytes_)),
        scales_(file.Bytes(spec.scales, spec.rows * scale_bytes_)),
        zeros_(spec.zeros == kAbsent ? nullptr : file.Bytes(spec.zeros, spec.rows * zero_bytes_)) {}

  [[nodiscard]] const uint8_t* Codes(Index row) const { return codes_ + row * row_bytes_; }

  [[nodiscard]] float Scale(Index row, Index block) const {
    const uint8_t* bytes = scales_ + row * scale_bytes_ + block * (spec_.short_scales ? 2 : 4);
    const uint32_t word = spec_.short_scales ? uint32_t{bytes[0]} << 16 | uint32_t{bytes[1]} << 24 : WordAt(bytes);
    float scale = 0;
    std::memcpy(&scale, &word, sizeof scale);
    return scale;
  }

  [[nodiscard]] int Zero(Index row, Index block) const {
    if (zeros_ == nullptr) return 1 << (spec_.bits - 1);
    const uint8_t* zeros = zeros_ + row * zero_bytes_;
    return spec_.bits == 8 ? zeros[block] : (zeros[block / 2] >> (block % 2 * 4)) & 0x0F;
  }

  struct ByteBlock {
    const uint8_t* codes;
    int zero;
  };

  // Of a table. Narrow codes are widened into `space`.
  [[nodiscard]] ByteBlock Bytes(Index row, Index block, uint8_t* space) const {
    Require(spec_.bits > 4, "a table must have more than 4 bits");
    const uint8_t* codes = Codes(row) + block * spec_.block * spec_.bits / 8;
    if (spec_.bits == 8) return {codes, Zero(row, block)};
    return {WidenCodes(codes, spec_.block, spec_.bits, space), 128};
  }

  void ReadRow(Index row, float* out) const {
    Require(row >= 0 && row < spec_.rows, "token id {} is outside the vocabulary of {}", row, spec_.rows);
    uint8_t space[kLargestBlock];
    for (Index block = 0; block < spec_.blocks(); ++block, out += spec_.block) {
      const float scale = Scale(row, block);
      const auto [codes, zero] = Bytes(row, block, space);
      for (Index i = 0; i < spec_.block; ++i) out[i] = static_cast<float>(codes[i] - zero) * scale;
    }
  }

  void Prefetch(Index row) const {
    for (Index i = 0; i < row_bytes_; i += kCacheLine) __builtin_prefetch(Codes(row) + i);
    __builtin_prefetch(scales_ + row * scale_bytes_);
    if (zeros_ != nullptr) __builtin_prefetch(zeros_ + row * zero_bytes_);
  }

  void Release() const {
    file_.Release(codes_, spec_.rows * row_bytes_);
    file_.Release(scales_, spec_.rows * scale_bytes_);
    if (zeros_ != nullptr) file_.Release(zeros_, spec_.rows * zero_bytes_);
  }

 private:
  MatrixSpec spec_;
  WeightFile file_;
  Index row_bytes_, scale_bytes_, zero_bytes_;
  const uint8_t *codes_, *scales_, *zeros_;
};

}  // namespace qwen
