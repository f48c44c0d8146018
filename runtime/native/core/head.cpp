#include "core/head.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <vector>

namespace qwen {
namespace {

constexpr Index kGroup = 128;

struct Entry {
  float logit;
  int32_t id;
  bool operator<(const Entry& other) const { return logit != other.logit ? logit > other.logit : id < other.id; }
};

// NaN unless all are finite.
float GroupMax(const Kernels& kernels, const float* x, Index count) {
  const Index whole = count / kWidestLanes * kWidestLanes;
  float max = whole > 0 ? kernels.max(x, whole) : -INFINITY;
  for (Index i = whole; i < count; ++i) max = std::isfinite(x[i]) ? std::max(max, x[i]) : NAN;
  return max;
}

// The best `count`, in order, from a row's logits and the maxima of its groups. False if a logit is not finite.
bool Choose(const float* logits, Index vocabulary, const float* maxima, Index count, Entry* best) {
  const Index groups = DivideUp(vocabulary, kGroup);
  if (std::any_of(maxima, maxima + groups, [](float max) { return std::isnan(max); })) return false;
  // At least `count` logits reach the count-th highest maximum, so most groups need no second look.
  float floor = -INFINITY;
  if (groups >= count) {
    std::vector<float> ranked(maxima, maxima + groups);
    std::nth_element(ranked.begin(), ranked.begin() + count - 1, ranked.end(), std::greater<>());
    floor = ranked[count - 1];
  }
  std::vector<Entry> entries;
  entries.reserve(2 * count);
  for (Index group = 0; group < groups; ++group) {
    if (maxima[group] < floor) continue;
    for (Index id = group * kGroup, end = std::min(id + kGroup, vocabulary); id < end; ++id) {
      if (logits[id] >= floor) entries.push_back({logits[id], static_cast<int32_t>(id)});
    }
  }
  std::sort(entries.begin(), entries.end());
  std::copy_n(entries.begin(), count, best);
  return true;
}

float FineLogit(const Kernels& kernels, const Rescoring& rescoring, Index row, Index id) {
  thread_local Scratch<float> space;
  float* weights = space.Take(rescoring.width);
  rescoring.table->ReadRow(id, weights);
  return kernels.dot(weights, rescoring.hidden + row * rescoring.width, rescoring.width);
}

}  // namespace

void Shortlist(const Machine& machine, float* logits, Index rows, Index vocabulary, const Rescoring& rescoring,
               const Shortlists& out) {
  Require(out.count >= 1 && out.count <= vocabulary, "a shortlist of {} must be no longer than the vocabulary of {}",
          out.count, vocabulary);
  const Index groups = DivideUp(vocabulary, kGroup);
  std::vector<float> maxima(rows * groups);
  machine.ForEachRow(rows * groups, [&](Index at) {
    const Index first = at % groups * kGroup;
    maxima[at] =
        GroupMax(machine.kernels, logits + at / groups * vocabulary + first, std::min(kGroup, vocabulary - first));
  });
  std::vector<Entry> entries(rows * out.count);
  machine.run(rows, [&](Index row) {
    Entry* best = &entries[row * out.count];
    const bool finite = Choose(logits + row * vocabulary, vocabulary, &maxima[row * groups], out.count, best);
    out.bounds[row] = finite ? best[out.count - 1].logit : NAN;
  });
  machine.ForEachRow(rescoring.table != nullptr ? rows * out.count : 0, [&](Index at) {
    const Index row = at / out.count;
    if (std::isnan(out.bounds[row])) return;
    if (at + 1 < rows * out.count) rescoring.table->Prefetch(entries[at + 1].id);
    Entry& entry = entries[at];
    logits[row * vocabulary + entry.id] = entry.logit = FineLogit(machine.kernels, rescoring, row, entry.id);
  });
  machine.ForEachRow(rows, [&](Index row) {
    Entry *best = &entries[row * out.count], *end = best + out.count;
    if (!std::all_of(best, end, [](const Entry& entry) { return std::isfinite(entry.logit); })) out.bounds[row] = NAN;
    if (!std::isnan(out.bounds[row])) std::sort(best, end);
    std::transform(best, end, out.ids + row * out.count, [](const Entry& entry) { return entry.id; });
    std::transform(best, end, out.logits + row * out.count, [](const Entry& entry) { return entry.logit; });
  });
}

}  // namespace qwen
