#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "core/memory.h"
#include "core/recorder.h"
#include "ort/call.h"
#include "ort/node.h"

namespace qwen {

class Runnable {
 public:
  virtual ~Runnable() = default;
  virtual void Run(const Tensors& tensors, const Machine& machine) = 0;
};

// One node of the graph. Its first input is the weights' file, and it keeps no state but what it reads from there.
class Operator : public Runnable {
 public:
  explicit Operator(const Node& node);

  void Run(const Tensors& tensors, const Machine& machine) final;

 protected:
  // Runs in the first call, since only a call has the weights and the threads.
  virtual void Load(const Call& /*call*/) {}
  virtual void Compute(const Call& call) const = 0;

  [[nodiscard]] WeightFile Weights(const Call& call) const;
  [[nodiscard]] const SessionSettings& settings() const { return settings_; }

 private:
  SessionSettings settings_;
  std::unique_ptr<Recorder> recorder_;
  std::mutex loading_;
  bool loaded_ = false;
};

struct Signature {
  const char* name;
  std::vector<ort::Type> inputs, outputs;  // kAny alone is any number, of any types
  size_t required_inputs;
  std::unique_ptr<Runnable> (*make)(const Node& node);
};

std::vector<Signature> Signatures();
Signature PagedAttentionSignature();
Signature UnmaskedAttentionSignature();
Signature DeltaNetSignature();
Signature GraphSignature();  // not among the Signatures, which are what a Graph may hold

}  // namespace qwen
