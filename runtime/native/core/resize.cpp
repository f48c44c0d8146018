#include "core/resize.h"

#include <cmath>
#include <numeric>
#include <vector>

namespace qwen {
namespace {

constexpr Index kChannels = 3;
constexpr int kFractionBits = 22;

// Keys' cubic, with a = -0.5.
double Cubic(double distance) {
  const double x = std::abs(distance);
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

// The neighbours that one new pixel is a mean of.
struct Window {
  Index first;
  std::vector<int32_t> weights;
};

std::vector<Window> Windows(Index from, Index to) {
  const double step = static_cast<double>(from) / static_cast<double>(to), spread = std::max(step, 1.0);
  std::vector<Window> windows(to);
  for (Index index = 0; index < to; ++index) {
    const double centre = (static_cast<double>(index) + 0.5) * step;
    const Index first = std::max<Index>(0, std::llround(centre - 2 * spread));
    std::vector<double> exact(std::min<Index>(from, std::llround(centre + 2 * spread)) - first);
    std::iota(exact.begin(), exact.end(), static_cast<double>(first));
    for (double& place : exact) place = Cubic((place - centre + 0.5) * (1 / spread));
    const double total = std::accumulate(exact.begin(), exact.end(), 0.0);
    windows[index].first = first;
    for (const double weight : exact)
      windows[index].weights.push_back(static_cast<int32_t>(std::lround(weight / total * (1 << kFractionBits))));
  }
  return windows;
}

// [lines, from, run] to [lines, to, run].
void Pass(const uint8_t* source, uint8_t* target, Index lines, Index from, Index to, Index run) {
  const std::vector<Window> windows = Windows(from, to);
  for (Index line = 0; line < lines; ++line) {
    for (const Window& window : windows) {
      for (Index byte = 0; byte < run; ++byte) {
        int32_t sum = 1 << (kFractionBits - 1);
        Index place = line * from + window.first;
        for (const int32_t weight : window.weights) sum += weight * source[run * place++ + byte];
        *target++ = static_cast<uint8_t>(std::clamp(sum >> kFractionBits, 0, 255));
      }
    }
  }
}

}  // namespace

void Resize(const uint8_t* source, PictureSize from, uint8_t* target, PictureSize to) {
  // Each pass rounds, so their order shows. This is that of Pillow 13.
  if (from.height - to.height > std::max<Index>(0, 2 * (from.width - to.width))) {
    std::vector<uint8_t> lowered(to.height * from.width * kChannels);
    Pass(source, lowered.data(), 1, from.height, to.height, from.width * kChannels);
    Pass(lowered.data(), target, to.height, from.width, to.width, kChannels);
  } else {
    std::vector<uint8_t> narrowed(from.height * to.width * kChannels);
    Pass(source, narrowed.data(), from.height, from.width, to.width, kChannels);
    Pass(narrowed.data(), target, 1, from.height, to.height, to.width * kChannels);
  }
}

}  // namespace qwen
