#include "core/experts.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace qwen {

Experts::Experts(const ExpertsSpec& spec)
    : spec_(spec), gate_up_(spec.gate_up, Gating::kPairs), down_(spec.down, Gating::kNone) {
  Require(spec.router >= 0, "a mixture needs a router, not the offset {}", spec.router);
  Require(IsDimension(spec.count) && spec.active >= 1 && spec.active <= spec.count,
          "a mixture has no more active experts than its {}, and at least 1, not {}", spec.count, spec.active);
  Require(gate_up_.outputs() == spec.count * down_.inputs() && down_.outputs() == spec.count * width(),
          "matrices of {} x {} and {} x {} do not fit {} experts", gate_up_.rows(), gate_up_.inputs(), down_.rows(),
          down_.inputs(), spec.count);
  Require(width() % kPanelRows == 0, "the experts' width must be a multiple of 32, not {}", width());
}

void Experts::Load(const Machine& machine, const WeightFile& file) {
  router_ = file.TransposedFloats(spec_.router, width(), spec_.count);
  shared_gate_ = file.Floats(spec_.shared_gate, width());
  gate_up_.Pack(machine, file, kAbsent);
  down_.Pack(machine, file, kAbsent);
}

// [tokens][active], the best first. A score that is not finite makes the shares NaN.
std::vector<Experts::Choice> Experts::Choose(const Machine& machine, const float* x, Index tokens) const {
  std::vector<float> scores(tokens * spec_.count);
  machine.ForEachRow(tokens * spec_.count, [&](Index at) {
    scores[at] = machine.kernels.dot(x + at / spec_.count * width(), &router_[at % spec_.count * width()], width());
  });
  std::vector<Choice> choices(tokens * spec_.active);
  machine.ForEachRow(tokens, [&](Index token) {
    const float* own = &scores[token * spec_.count];
    const bool finite = std::all_of(own, own + spec_.count, [](float score) { return std::isfinite(score); });
    std::vector<Index> order(spec_.count);
    std::iota(order.begin(), order.end(), 0);
    const auto better = [&](Index a, Index b) { return own[a] != own[b] ? own[a] > own[b] : a < b; };
    if (finite) std::partial_sort(order.begin(), order.begin() + spec_.active, order.end(), better);
    const auto odds = [&](Index expert) { return std::exp(own[expert] - own[order[0]]); };
    float total = finite ? 0 : NAN;
    for (Index rank = 0; rank < (spec_.normalized ? spec_.active : spec_.count); ++rank) total += odds(order[rank]);
    for (Index rank = 0; rank < spec_.active; ++rank)
      choices[token * spec_.active + rank] = {order[rank], odds(order[rank]) / total};
  });
  return choices;
}

void Experts::Run(const Machine& machine, const float* x, const float* shared, Index tokens, Index terms,
                  float* out) const {
  if (tokens == 0) return;
  Require((shared == nullptr) == shared_gate_.empty(), "a shared expert and its gate go together");
  Require(tokens * spec_.active <= kLargestDimension, "a step has too many tokens: {}", tokens);
  const std::vector<Choice> choices = Choose(machine, x, tokens);
  const auto rows = static_cast<Index>(choices.size());
  // Each choice becomes a row, in the order of the experts.
  std::vector<Index> counts(spec_.count), next_row(spec_.count), row_of(rows), token_of(rows);
  for (const Choice& choice : choices) ++counts[choice.expert];
  std::exclusive_scan(counts.begin(), counts.end(), next_row.begin(), Index{0});
  for (Index index = 0; index < rows; ++index) {
    row_of[index] = next_row[choices[index].expert]++;
    token_of[row_of[index]] = index / spec_.active;
  }

  thread_local Scratch<float> space;
  const Index size = down_.inputs();
  float *inner = space.Take(rows * (size + width())), *results = inner + rows * size;
  gate_up_.MultiplyParts(
      machine, [&](Index row, float*) { return x + token_of[row] * width(); }, counts, terms, inner);
  down_.MultiplyParts(
      machine, [&](Index row, float*) { return inner + row * size; }, counts, terms, results);
  machine.ForEachRow(tokens, [&](Index token) {
    float* total = out + token * width();
    std::fill_n(total, width(), 0);
    for (Index index = token * spec_.active; index < (token + 1) * spec_.active; ++index) {
      machine.kernels.blend(total, 1, results + row_of[index] * width(), choices[index].share, width(), total);
    }
    if (shared == nullptr) return;
    const float gate = machine.kernels.dot(x + token * width(), shared_gate_.data(), width());
    machine.kernels.blend(total, 1, shared + token * width(), 1 / (1 + std::exp(-gate)), width(), total);
  });
}

}  // namespace qwen
