#include "core/head.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <vector>

namespace qwen {
namespace {

constexpr Index kGroup = 256;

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

// The best `count`, in order; none if a logit is not finite.
std::vector<Entry> Best(const Kernels& kernels, const float* logits, Index vocabulary, Index count) {
  const Index groups = DivideUp(vocabulary, kGroup);
  std::vector<float> maxima(groups);
  for (Index group = 0; group < groups; ++group) {
    maxima[group] = GroupMax(kernels, logits + group * kGroup, std::min(kGroup, vocabulary - group * kGroup));
    if (std::isnan(maxima[group])) return {};
  }
  // At least `count` logits reach the count-th highest maximum, so most groups need no second look.
  float floor = -INFINITY;
  if (groups >= count) {
    std::vector<float> ranked = maxima;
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
  entries.resize(count);
  return entries;
}

// False if a new logit is not finite.
bool Rescore(const Kernels& kernels, const Rescoring& rescoring, Index row, std::vector<Entry>& entries,
             float* logits) {
  std::vector<float> weights(rescoring.width);
  for (const Entry& entry : entries) rescoring.table->Prefetch(entry.id);
  for (Entry& entry : entries) {
    rescoring.table->ReadRow(entry.id, weights.data());
    logits[entry.id] = entry.logit =
        kernels.dot(weights.data(), rescoring.hidden + row * rescoring.width, rescoring.width);
    if (!std::isfinite(entry.logit)) return false;
  }
  std::sort(entries.begin(), entries.end());
  return true;
}

}  // namespace

void Shortlist(const Machine& machine, float* logits, Index rows, Index vocabulary, const Rescoring& rescoring,
               const Shortlists& out) {
  Require(out.count >= 1 && out.count <= vocabulary, "a shortlist of {} must be no longer than the vocabulary of {}",
          out.count, vocabulary);
  machine.run(rows, [&](Index row) {
    float* own = logits + row * vocabulary;
    std::vector<Entry> entries = Best(machine.kernels, own, vocabulary, out.count);
    out.bounds[row] = entries.empty() ? NAN : entries.back().logit;
    if (rescoring.table != nullptr && !Rescore(machine.kernels, rescoring, row, entries, own)) out.bounds[row] = NAN;
    entries.resize(out.count);
    for (Index i = 0; i < out.count; ++i) {
      out.ids[row * out.count + i] = entries[i].id;
      out.logits[row * out.count + i] = entries[i].logit;
    }
  });
}

}  // namespace qwen
