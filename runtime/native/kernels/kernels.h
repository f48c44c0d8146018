// The inner loops, as a table with one entry for each instruction set. They check nothing: core/ does.
//
// A row's result never depends on how many rows go with it, since every sum has one fixed order.
#pragma once

#include <cstdint>

#include "kernels/attention_types.h"
#include "kernels/float_panel.h"

namespace qwen {

constexpr Index kCacheLine = 64;
constexpr int kToSecondCache = 2;  // for prefetching: the first has room for few requests at once
constexpr int kPastTheCaches = 0;
constexpr Index kPanelRows = 32;    // outputs that a product computes together
constexpr Index kWordBytes = 4;     // what one lane of an integer dot product takes
constexpr Index kWidestLanes = 16;  // every length that a kernel takes is a multiple of this
constexpr Index kGatedRows = kPanelRows / 2;
constexpr Index kRanksAtOnce = 4;  // of an adapter
constexpr Index kWordRowBytes = kPanelRows * kWordBytes;
constexpr uint32_t kEachByte = 0x01010101, kLowNibbles = 0x0F0F0F0F;
constexpr float kLargestInt8 = 127;
constexpr float kSmallestRange = 1e-30F;  // keeps the inverse of a scale finite

// 32 rows of a quantized matrix. Lane r of every vector belongs to row r. A weight is (code - zero) * scale *
// row_scale.
//
// A row's codes come in groups of a few words. Each word of a group lies in a plane of its own, as uint32[groups][32],
// because a core reads several streams faster than one. The next panel follows in every plane and array.
//
//   8 bits      4 words of four neighbouring weights
//   4 bits      4 words of eight: the first four in the low nibbles of its bytes, and the next four in the high ones
//   5, 6 bits   a word of high bits, then the 4 or 2 words of low bits that it completes. Byte j of the high word has
//               the bits of weight j of each four, the first four's lowest.
struct Panel {
  const uint8_t* words;
  Index plane_bytes;
  const int16_t* scales;    // [blocks][32]
  const uint8_t* zeros;     // [blocks][32], or null if all are the middle code
  const float* row_scales;  // [32]
  const float* bias;        // [32], or null
  Index columns, block, bits;
};

static constexpr Index GroupColumns(Index bits) { return bits <= 5 ? 32 : 16; }  // a block is whole groups
static constexpr Index GroupWords(Index bits) { return GroupColumns(bits) * bits / (8 * kWordBytes); }

// Of each four columns, the first two are in one half of a block and the others in the other: AVX2 sums them apart.
struct BlockSummary {
  float scale;  // NaN or infinite if any of the block's values is
  int32_t negated_sum;
  int16_t negated_halves[2];
};

// Rows rounded to 8 bits in the weights' blocks. Each term after the first holds what those before it missed.
//
//   codes       int8[rows][terms][columns]
//   summaries   BlockSummary[rows][terms][blocks]
struct Activations {
  const int8_t* codes;
  const BlockSummary* summaries;
  Index terms;
  int32_t heaviest_half;  // no half of a block has magnitudes that add up to more
};

// Of the cache: floats, 16-bit integers or 8-bit ones.
enum class Element { kFloat, kHalf, kInt8 };

// c[rows][width] = a[rows][depth] * b[depth][width], plus what c holds if `add`. Strides count elements.
struct TileProduct {
  const float *a, *b;  // b has no gaps between rows
  float* c;
  Index a_stride, c_stride, rows, depth, width;
  bool add;
  const float* next_b;  // fetched into the cache on the way
};

struct Sizes {
  float largest, squares;  // the sum of squares is not finite if any value is not
};

// The gated delta rule, on a strip of a head's state: float[depth][width], where width is 16 or 32. For each token,
//
//   state = kept * state + key (x) strength * (value - key . kept * state)        value = query . state
struct DeltaStep {
  const float* from;
  float* to;                    // may be the same
  const float *queries, *keys;  // [tokens][depth]
  float* values;
  const float *kept, *strengths;  // [tokens]
  Index tokens, depth, width, value_stride;
};

// An adapter's factors are bfloat16, or floats where the matrix that they change loses nothing either.
struct Factors {
  const void* values;
  bool are_floats;

  [[nodiscard]] Factors From(Index index) const {
    return {static_cast<const uint16_t*>(values) + index * (are_floats ? 2 : 1), are_floats};
  }
};

// out[rows][16] += projections[rows][depth] * factors[depth][16]
struct Expansion {
  const float* projections;
  Factors factors;
  float* out;
  Index rows, depth, stride, out_stride;
};

struct Kernels {
  const char* name;

  // Returns the heaviest half.
  int32_t (*quantize)(const float* x, Index columns, Index block, int8_t* codes, BlockSummary* summaries);
  // Sylvester's matrix, scaled to be orthogonal, on each block: a power of two, 16 or more. `out` may be x.
  void (*hadamard)(const float* x, Index columns, Index block, float* out);
  // out[row * out_stride + r] for each row of activations, and each r of the panel's 32.
  void (*multiply)(const Panel& panel, const Activations& activations, Index rows, float* out, Index out_stride);
  void (*multiply_floats)(const FloatPanel& panel, const FloatRows& x, Index rows, float* out, Index out_stride);
  // Writes one step's lines in the indexed form, from float[4][32].
  Indexing (*index_step)(const float* weights, const uint8_t* high_bytes, uint8_t* lines, Index plane_bytes);
  void (*multiply_tile)(const TileProduct& product);

  float (*dot)(const float* x, const float* y, Index count);
  float (*max)(const float* x, Index count);  // NaN unless all are finite
  // Replaces x by exp(x - max). -infinity becomes exactly 0, and NaN reaches the sum.
  Exponentials (*exponentiate)(float* x, Index count);
  // For each row, out[i] = silu(pairs[i]) * pairs[16 + i]: pairs is [rows][32], and i is below 16.
  void (*gate)(const float* pairs, Index rows, float* out, Index out_stride);

  // integer_attention.h
  Sizes (*measure)(const float* x, Index count);
  void (*to_int16)(const float* x, float factor, Index count, int16_t* out);  // the products must fit
  void (*attend_int16)(const IntegerSegment& segment, const Queries& queries, const Partials& out);
  void (*attend_int8)(const IntegerSegment& segment, const Queries& queries, const Partials& out);

  void (*delta_step)(const DeltaStep& step);
  // out = x * sigmoid(gates)
  void (*sigmoid_gate)(const float* x, const float* gates, Index count, float* out);

  // low_rank.h. The products of x with kRanksAtOnce rows of factors.
  void (*project)(Factors factors, const float* x, Index columns, float* out);
  void (*expand)(const Expansion& expansion);

  // elementwise.h
  void (*blend)(const float* x, float x_weight, const float* y, float y_weight, Index count, float* out);
  void (*scale)(const float* x, const float* gains, float factor, float offset, Index count, float* out);
  void (*rotate)(const float* cos, const float* sin, Index half, float* head);
};

// Each is defined only where the compiler can target it.
extern const Kernels kScalar, kAvx2, kAvxVnni, kAvx512Vnni, kNeonDot;

}  // namespace qwen
