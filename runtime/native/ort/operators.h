#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "core/memory.h"
#include "core/pool_lender.h"
#include "ort/node.h"

namespace qwen {

// One node of the graph. Its first input is the weights' file, and it keeps no state but what it reads from there.
class Operator {
 public:
  explicit Operator(const Node& node);
  virtual ~Operator() = default;
  Operator(const Operator&) = delete;
  Operator& operator=(const Operator&) = delete;

  void Run(const ort::Functions& api, ort::KernelContext* context);

 protected:
  // Runs in the first call, since only a call has the weights and the threads.
  virtual void Load(const Call& /*call*/) {}
  virtual void Compute(const Call& call) const = 0;

  [[nodiscard]] WeightFile Weights(const Call& call) const;
  [[nodiscard]] const SessionSettings& settings() const { return settings_; }

 private:
  SessionSettings settings_;
  std::optional<PoolLender> lender_;
  std::unique_ptr<Recorder> recorder_;
  std::mutex loading_;
  bool loaded_ = false;
};

struct Signature {
  const char* name;
  std::vector<ort::Type> inputs, outputs;
  size_t required_inputs;
  std::unique_ptr<Operator> (*make)(const Node& node);
};

std::vector<Signature> Signatures();
Signature PagedAttentionSignature();
Signature DeltaNetSignature();

}  // namespace qwen
