// A whole graph of the other operators, as one node. The weights push all else out of the caches, so ONNX Runtime's
// work for each node is slow, and it is all serial. runners/native/one_node.py turns a native graph into this form.
//
// Values are numbered as they come: the inputs, then each node's outputs. The attributes are:
//
//   input_count, node_count
//   results                         the value that each output is
//   N.type, N.inputs, N.output_count   of node N, whose own attributes also follow "N."
//
// An input that is left out is -1.
#include <algorithm>
#include <deque>
#include <map>

#include "ort/reading.h"

namespace qwen {
namespace {

class Graph : public Runnable {
 public:
  explicit Graph(const Node& node) : input_count_(node.Integer("input_count")) {
    Require(IsDimension(input_count_), "a graph cannot have {} inputs", input_count_);
    values_.resize(input_count_);
    const std::vector<Signature> signatures = Signatures();
    for (Index number = 0, count = node.Integer("node_count"); number < count; ++number)
      AddStep(signatures, node.Inner(number));
    Index output = 0;
    for (const Index result : node.Integers("results")) {
      Require(result >= input_count_ && result < ValueCount() && values_[result].output == kAbsent,
              "output {} is not a value of its own that a node makes", output);
      values_[result].output = output++;
    }
    ShareSpaces();
  }

  void Run(const Tensors& outer, const Machine& machine) override {
    const std::lock_guard lock(running_);
    for (Index input = 0; input < input_count_; ++input) values_[input].tensor = outer.Input(input);
    for (const Step& step : steps_) step.op->Run(StepTensors(step, values_, outer), machine);
  }

 private:
  using Space = Scratch<uint8_t>;

  struct Value {
    AnyTensor tensor{};
    Space* space = nullptr;
    Index output = kAbsent;  // of the graph, if it is one
    size_t last_step = 0;    // that uses it
  };

  struct Step {
    std::unique_ptr<Runnable> op;
    std::string type;
    std::vector<Index> inputs;
    Index first_output, output_count;
  };

  class StepTensors : public Tensors {
   public:
    StepTensors(const Step& step, std::vector<Value>& values, const Tensors& outer)
        : step_(step), values_(values), outer_(outer) {}

    [[nodiscard]] bool Has(size_t input) const override {
      return input < step_.inputs.size() && step_.inputs[input] != kAbsent;
    }

    [[nodiscard]] AnyTensor Input(size_t index) const override {
      Require(Has(index), "input {} is missing", index);
      return values_[step_.inputs[index]].tensor;
    }

    [[nodiscard]] void* Output(size_t index, ort::Type type, Index rows, Index columns) const override {
      Value& value = values_[step_.first_output + index];
      void* data = value.output != kAbsent ? outer_.Output(value.output, type, rows, columns)
                                           : value.space->Take(rows * columns * kWordBytes);  // as all outputs are
      value.tensor = {{data, rows, columns}, type};
      return data;
    }

   private:
    const Step& step_;
    std::vector<Value>& values_;
    const Tensors& outer_;
  };

  [[nodiscard]] Index ValueCount() const { return static_cast<Index>(values_.size()); }

  void AddStep(const std::vector<Signature>& signatures, const Node& node) {
    const auto kind = std::find_if(signatures.begin(), signatures.end(),
                                   [&](const Signature& signature) { return signature.name == node.type(); });
    if (kind == signatures.end()) throw std::invalid_argument("the native kernels have no operator " + node.type());
    Step step{kind->make(node), node.type(), node.Integers("inputs"), ValueCount(), node.Integer("output_count")};
    Require(step.output_count == static_cast<Index>(kind->outputs.size()), "node {} has {} outputs, not {}",
            steps_.size(), step.output_count, kind->outputs.size());
    for (const Index input : step.inputs) {
      if (input == kAbsent) continue;
      Require(input >= 0 && input < ValueCount(), "node {} takes value {}, which none before it makes", steps_.size(),
              input);
      values_[input].last_step = steps_.size();
    }
    values_.resize(ValueCount() + step.output_count, {.last_step = steps_.size()});
    steps_.push_back(std::move(step));
  }

  // A value takes over the space of one that is no longer needed. It is one of its own kind, and so of its size.
  void ShareSpaces() {
    std::map<std::pair<std::string, Index>, std::vector<const Value*>> holders;
    for (size_t number = 0; number < steps_.size(); ++number) {
      const Step& step = steps_[number];
      for (Index index = 0; index < step.output_count; ++index) {
        Value& value = values_[step.first_output + index];
        std::vector<const Value*>& kin = holders[{step.type, index}];
        const auto spent =
            std::find_if(kin.begin(), kin.end(), [&](const Value* old) { return old->last_step < number; });
        value.space = spent != kin.end() ? (*spent)->space : &spaces_.emplace_back();
        (spent != kin.end() ? *spent : kin.emplace_back()) = &value;
      }
    }
  }

  Index input_count_;
  std::vector<Step> steps_;
  std::vector<Value> values_;
  std::deque<Space> spaces_;
  std::mutex running_;  // since they are used in every call
};

}  // namespace

Signature GraphSignature() {
  return {.name = "Graph", .inputs = {ort::kAny}, .outputs = {ort::kAny}, .required_inputs = 1, .make = Make<Graph>};
}

}  // namespace qwen
