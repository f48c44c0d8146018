// Quantized weights times quantized activations, a panel at a time.
#pragma once

#include "kernels/processor.h"
#include "kernels/vector.h"

namespace qwen {

constexpr Index kWordRowBytes = kPanelRows * kWordBytes;
constexpr Index kPrefetchBytes = 4096;  // more than memory delivers to a core while one request is on its way

static inline Index BlockBytes(const Panel& panel) {
  return kPanelRows * panel.block * panel.bits / 8 + kPanelScaleBytes;
}

// The part-th four codes in each lane: of a word, or for 5 and 6 bits, of a group.
template <int Width>
static inline Ints FourCodes(const uint8_t* words, int part) {
  const auto first = Load<Bits>(words);
  if constexpr (Width == 8) return Ints(first ^ (kByteOffset * kEachByte));
  if constexpr (Width == 4) return Ints((first >> (4 * part)) & kLowNibbles);
  constexpr int kExtra = Width - 4;
  const Bits low = Load<Bits>(words + (1 + part / 2) * kWordRowBytes) >> (part % 2 * 4);
  const Bits high = part * kExtra <= 4 ? first << (4 - part * kExtra) : first >> (part * kExtra - 4);
  return Ints((low & kLowNibbles) | (high & (kEachByte * ((1 << kExtra) - 1) << 4)));
}

template <int Width>
static inline Ints ZerosAt(const Panel& panel, Index block, Index lane) {
  const Ints zeros = panel.zeros != nullptr ? Widen(panel.zeros + block * kPanelRows + lane) : Splat(1 << (Width - 1));
  return zeros - (Width == 8 ? kByteOffset : 0);
}

static inline Floats ScalesAt(const uint8_t* scales, Index lane) {
  return ToFloats(Widen(reinterpret_cast<const int16_t*>(scales) + lane));
}

static inline Floats Finished(const Panel& panel, Floats totals, Index lane) {
  return totals * Load<Floats>(panel.row_scales + lane) +
         (panel.bias != nullptr ? Load<Floats>(panel.bias + lane) : Floats{});
}

// Runs ahead of the weights that are being read. When a panel takes several passes, each fetches its share of the next
// panel, so that memory is busy during all of them.
class Fetcher {
 public:
  Fetcher(const Panel& panel, Index passes)
      : at_(panel.blocks + (passes == 1 ? kPrefetchBytes : panel.columns / panel.block * BlockBytes(panel))),
        word_step_((kWordRowBytes + passes - 1) / passes),
        scale_step_(kPanelScaleBytes / passes),
        is_fleeting_(passes == 1 && FavoursFleetingReads()) {}

  template <int Rows, int Vectors>
  void PassWord() {
    Fetch<Rows>(at_);
    if (Index{Vectors} * kLanes == kPanelRows) Fetch<Rows>(at_ + kCacheLine);
    at_ += word_step_;
  }
  template <int Rows>
  void PassScales() {
    Fetch<Rows>(at_);
    at_ += scale_step_;
  }

 private:
  template <int Rows>
  void Fetch(const uint8_t* line) const {
    if (Rows == 1 && is_fleeting_) return __builtin_prefetch(line, 0, 0);
    __builtin_prefetch(line, 0, kToSecondCache);
  }

  const uint8_t* at_;
  Index word_step_, scale_step_;
  bool is_fleeting_;
};

// Adds one word of each lane's weights to the sums of each row.
template <int Width, int Rows, int Vectors>
static inline void AddWord(const uint8_t* word, const int8_t* codes, Index row_stride, Ints (&sums)[Rows][Vectors]) {
  QWEN_UNROLL for (int part = 0; part < 8 / Width; ++part) {
    Ints weights[Vectors];
    QWEN_UNROLL for (int v = 0; v < Vectors; ++v) weights[v] = FourCodes<Width>(word + v * sizeof(Bits), part);
    QWEN_UNROLL for (int r = 0; r < Rows; ++r) {
      const Ints four = Splat(Load<int32_t>(codes + r * row_stride + part * kWordBytes));
      QWEN_UNROLL for (int v = 0; v < Vectors; ++v) {
        sums[r][v] = Width == 8 ? DotBytes(sums[r][v], weights[v], four) : DotNibbles(sums[r][v], weights[v], four);
      }
    }
  }
}

template <int Width, int Rows, int Vectors>
static inline void AddWords(const uint8_t* words, Index count, const int8_t* codes, Index row_stride, Fetcher& fetcher,
                            Ints (&sums)[Rows][Vectors]) {
  for (Index word = 0; word < count; ++word, words += kWordRowBytes, codes += kWordBytes * 8 / Width) {
    fetcher.PassWord<Rows, Vectors>();
    AddWord<Width>(words, codes, row_stride, sums);
  }
}

template <int Length, int Rows, int Vectors>
static inline void AddRuns(const uint8_t* words, Index count, const int8_t* codes, Index row_stride, Fetcher& fetcher,
                           Ints (&sums)[Rows][Vectors]) {
  for (Index word = 0; word < count; word += Length) {
    Ints run[Rows][Vectors] = {};
    AddWords<4>(words + word * kWordRowBytes, Length, codes + word * 2 * kWordBytes, row_stride, fetcher, run);
    QWEN_UNROLL for (int r = 0; r < Rows; ++r) {
      QWEN_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = EndRun(sums[r][v], run[r][v]);
    }
  }
}

template <int Width, int Rows, int Vectors>
static inline void AddGroup(const uint8_t* group, const int8_t* codes, Index row_stride, Ints (&sums)[Rows][Vectors]) {
  QWEN_UNROLL for (int part = 0; part < 8 / (Width - 4); ++part) {
    Ints weights[Vectors];
    QWEN_UNROLL for (int v = 0; v < Vectors; ++v) weights[v] = FourCodes<Width>(group + v * sizeof(Bits), part);
    QWEN_UNROLL for (int r = 0; r < Rows; ++r) {
      const Ints four = Splat(Load<int32_t>(codes + r * row_stride + part * kWordBytes));
      QWEN_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = DotNibbles(sums[r][v], weights[v], four);
    }
  }
}

// Where sums need runs, half a group is as much as one can take.
template <int Width, int Rows, int Vectors>
static inline void AddGroups(const uint8_t* words, Index count, const int8_t* codes, Index row_stride, Fetcher& fetcher,
                             Ints (&sums)[Rows][Vectors]) {
  constexpr int kParts = 8 / (Width - 4), kWords = 1 + kParts / 2;
  for (Index word = 0; word < count; word += kWords, words += kWords * kWordRowBytes, codes += kParts * kWordBytes) {
    QWEN_UNROLL for (int passed = 0; passed < kWords; ++passed) fetcher.PassWord<Rows, Vectors>();
    if constexpr (kWordsPerRun == 0) {
      AddGroup<Width>(words, codes, row_stride, sums);
      continue;
    }
    QWEN_UNROLL for (int v = 0; v < Vectors; ++v) {
      QWEN_UNROLL for (int half = 0; half < 2; ++half) {
        Ints run[Rows] = {};
        QWEN_UNROLL for (int step = 0; step < kParts / 2; ++step) {
          const int part = half * kParts / 2 + step;
          const Ints weights = FourCodes<Width>(words + v * sizeof(Bits), part);
          QWEN_UNROLL for (int r = 0; r < Rows; ++r) {
            run[r] = DotNibbles(run[r], weights, Splat(Load<int32_t>(codes + r * row_stride + part * kWordBytes)));
          }
        }
        QWEN_UNROLL for (int r = 0; r < Rows; ++r) sums[r][v] = EndRun(sums[r][v], run[r]);
      }
    }
  }
}

template <int Width, int Rows, int Vectors>
static inline void AddBlock(const uint8_t* words, Index count, const int8_t* codes, Index row_stride, Fetcher& fetcher,
                            Ints (&sums)[Rows][Vectors]) {
  if constexpr (Width == 5 || Width == 6) {
    AddGroups<Width>(words, count, codes, row_stride, fetcher, sums);
  } else if constexpr (Width == 8 || kWordsPerRun == 0) {
    AddWords<Width>(words, count, codes, row_stride, fetcher, sums);
  } else if (count >= kWordsPerRun) {
    AddRuns<kWordsPerRun>(words, count, codes, row_stride, fetcher, sums);
  } else {  // the smallest block
    AddRuns<kWordsPerRun / 2>(words, count, codes, row_stride, fetcher, sums);
  }
}

// `Rows` rows of activations by `Vectors` vectors of the panel's lanes, from `lane` on. Width is the weights' bits.
template <int Width, int Rows, int Vectors>
static Fetcher MultiplyLanes(const Panel& panel, const Activations& activations, Fetcher fetcher, Index lane,
                             float* out, Index out_stride) {
  const Index blocks = panel.columns / panel.block, words = panel.block * Width / (8 * kWordBytes);
  const Index row_stride = activations.terms * panel.columns, summary_stride = activations.terms * blocks;
  const int8_t* codes = activations.codes;
  const BlockSummary* summaries = activations.summaries;
  Floats totals[Rows][Vectors] = {};
  for (Index term = 0; term < activations.terms; ++term) {
    const uint8_t* data = panel.blocks;
    for (Index block = 0; block < blocks; ++block, codes += panel.block, ++summaries) {
      // The sum of (code - zero) * activation starts from its second part.
      Ints sums[Rows][Vectors];
      QWEN_UNROLL for (int v = 0; v < Vectors; ++v) {
        const Ints zeros = ZerosAt<Width>(panel, block, lane + Index{v} * kLanes);
        QWEN_UNROLL for (int r = 0; r < Rows; ++r) sums[r][v] = zeros * summaries[r * summary_stride].negated_sum;
      }
      AddBlock<Width>(data + lane * kWordBytes, words, codes, row_stride, fetcher, sums);
      data += words * kWordRowBytes;
      fetcher.PassScales<Rows>();
      QWEN_UNROLL for (int v = 0; v < Vectors; ++v) {
        const Floats scales = ScalesAt(data, lane + Index{v} * kLanes);
        QWEN_UNROLL for (int r = 0; r < Rows; ++r) {
          totals[r][v] = Fma(ToFloats(sums[r][v]), scales * summaries[r * summary_stride].scale, totals[r][v]);
        }
      }
      data += kPanelScaleBytes;
    }
  }
  QWEN_UNROLL for (int v = 0; v < Vectors; ++v, lane += kLanes) {
    QWEN_UNROLL for (int r = 0; r < Rows; ++r) Store(Finished(panel, totals[r][v], lane), out + r * out_stride + lane);
  }
  return fetcher;
}

// Tiles of `Rows` rows, then one smaller tile for what is left.
template <int Width, int Rows>
static void MultiplyRows(const Panel& panel, Activations activations, Fetcher fetcher, Index rows, float* out,
                         Index out_stride) {
  constexpr int kVectors = TileVectors(Rows, kPanelRows / kLanes);
  for (; rows >= Rows; rows -= Rows, out += Rows * out_stride) {
    for (Index lane = 0; lane < kPanelRows; lane += Index{kVectors} * kLanes) {
      fetcher = MultiplyLanes<Width, Rows, kVectors>(panel, activations, fetcher, lane, out, out_stride);
    }
    activations.codes += Rows * activations.terms * panel.columns;
    activations.summaries += Rows * activations.terms * (panel.columns / panel.block);
  }
  if constexpr (Rows > 1) {
    if (rows > 0) MultiplyRows<Width, Rows - 1>(panel, activations, fetcher, rows, out, out_stride);
  }
}

static void MultiplyPacked(const Panel& panel, const Activations& activations, Index rows, float* out,
                           Index out_stride) {
  const auto passes_for = [](Index tile) {
    return tile == 0 ? 0 : kPanelRows / kLanes / TileVectors(static_cast<int>(tile), kPanelRows / kLanes);
  };
  const Index passes = (rows / kTileRows * passes_for(kTileRows) + passes_for(rows % kTileRows)) * activations.terms;
  if (passes == 0) return;
  auto* multiply = MultiplyRows<8, kTileRows>;
  if (panel.bits == 4) multiply = MultiplyRows<4, kTileRows>;
  if (panel.bits == 5) multiply = MultiplyRows<5, kTileRows>;
  if (panel.bits == 6) multiply = MultiplyRows<6, kTileRows>;
  multiply(panel, activations, Fetcher(panel, passes), rows, out, out_stride);
}

}  // namespace qwen
