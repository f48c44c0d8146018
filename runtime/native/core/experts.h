// A mixture of experts. A step reads only the experts that its tokens choose, and each of those once.
#pragma once

#include <vector>

#include "core/packed_matrix.h"

namespace qwen {

struct ExpertsSpec {
  Index count, active;
  bool normalized;
  Index router, shared_gate;  // offsets of float[inputs][count] and float[inputs]; the second may be kAbsent
  AnySpec gate_up, down;      // all experts' rows, one expert after another
};

class Experts {
 public:
  explicit Experts(const ExpertsSpec& spec);

  void Load(const Machine& machine, const WeightFile& file);
  // `shared` is the shared expert's output, if there is one.
  void Run(const Machine& machine, const float* x, const float* shared, Index tokens, Index terms, float* out) const;

  [[nodiscard]] Index width() const { return gate_up_.inputs(); }

 private:
  struct Choice {
    Index expert;
    float share;
  };

  [[nodiscard]] std::vector<Choice> Choose(const Machine& machine, const float* x, Index tokens) const;

  ExpertsSpec spec_;
  PackedMatrix gate_up_, down_;
  std::vector<float> router_, shared_gate_;
};

}  // namespace qwen
