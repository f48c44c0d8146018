// What an operator is made from: its node's attributes, and the session's settings. Failures throw.
#pragma once

#include <chrono>
#include <string>
#include <vector>

#include "core/common.h"
#include "ort/api.h"

namespace qwen {

void Check(const ort::Functions& api, ort::Status* status);

// The session's config entries, each with the prefix "qwen_onnx.". docs/reference/file.md lists them.
struct SessionSettings {
  const Kernels* kernels;
  Element cache_type;
  Index terms;  // of activations
  bool weights_are_mapped;
  bool streamed;                       // experts are repacked for each call, and not kept
  Index threads;                       // of the library's own; with 0, it uses ONNX Runtime's
  std::chrono::microseconds patience;  // of those, before they sleep
  std::string record;                  // the Recorder's file, if any
};

class Node {
 public:
  Node(const ort::Functions& api, const ort::KernelInfo* info, const char* type)
      : api_(api), info_(info), type_(type) {}

  [[nodiscard]] Node Inner(Index number) const;  // of a Graph

  [[nodiscard]] const std::string& type() const { return type_; }
  [[nodiscard]] Index Integer(const std::string& name) const;
  [[nodiscard]] Index Integer(const std::string& name, Index fallback) const;
  [[nodiscard]] float Real(const char* name) const;
  [[nodiscard]] std::vector<float> Reals(const char* name) const {
    return Array(api_.KernelInfoGetAttributeArray_float, name);
  }
  [[nodiscard]] std::vector<Index> Integers(const std::string& name) const {
    return Array(api_.KernelInfoGetAttributeArray_int64, name.c_str());
  }
  [[nodiscard]] SessionSettings Settings() const;

 private:
  template <typename Value>
  std::vector<Value> Array(ort::Status* (*get)(const ort::KernelInfo*, const char*, Value*, size_t*),
                           const char* name) const {
    size_t size = 0;
    Check(api_, get(info_, (prefix_ + name).c_str(), nullptr, &size));
    std::vector<Value> values(size);
    Check(api_, get(info_, (prefix_ + name).c_str(), values.data(), &size));
    return values;
  }
  [[nodiscard]] std::string Entry(const std::string& key, const char* fallback) const;

  const ort::Functions& api_;
  const ort::KernelInfo* info_;
  std::string type_, prefix_;
};

}  // namespace qwen
