// What both hosts need from the command line and from an export's metadata.
#pragma once

#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>
#include <numeric>
#include <sstream>

using Ids = std::vector<int64_t>;
constexpr int64_t kPrefillChunk = 512;

// Reads "1,2,3" and JSON's "[1, 2, 3]".
inline Ids ParseIds(std::string text) {
  std::replace_if(
      text.begin(), text.end(), [](char c) { return c == ',' || c == '[' || c == ']'; }, ' ');
  std::istringstream stream(text);
  Ids ids;
  for (int64_t id = 0; stream >> id;) ids.push_back(id);
  if (!stream.eof()) throw std::runtime_error("not a list of whole numbers: " + text);
  return ids;
}

inline int64_t CountOf(const Ids& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

// Skims the protobuf, since a session could be asked only after it had loaded the stock graph.
inline std::map<std::string, std::string> ReadMetadata(const std::filesystem::path& path) {
  constexpr uint64_t kWithLength = 2, kMetadataTag = 14 << 3 | kWithLength, kKeyTag = 1 << 3 | kWithLength;
  const uint64_t size = std::filesystem::file_size(path);
  const std::string fault = path.string() + " is cut short, or not an ONNX file";
  std::ifstream file(path, std::ios::binary);
  const auto at = [&] { return static_cast<uint64_t>(file.tellg()); };
  const auto varint = [&] {
    uint64_t value = 0;
    for (int shift = 0, byte = 0; shift < 64 && (byte = file.get()) != EOF; shift += 7) {
      value |= static_cast<uint64_t>(byte & 127) << shift;
      if (byte < 128) return value;
    }
    throw std::runtime_error(fault);
  };
  std::map<std::string, std::string> entries;
  while (at() < size) {
    const uint64_t tag = varint(), length = varint(), end = at() + (tag % 8 == kWithLength ? length : 0);
    for (std::string key; tag == kMetadataTag && at() < end;) {
      std::string& text = varint() == kKeyTag ? key : entries[key];
      text.resize(std::min(varint(), size));
      if (!file.read(text.data(), static_cast<std::streamsize>(text.size()))) throw std::runtime_error(fault);
    }
    file.seekg(static_cast<std::streamoff>(std::clamp(end, at(), size)));
  }
  return entries;
}

class Export {
 public:
  explicit Export(const std::filesystem::path& path) : metadata_(ReadMetadata(path)) {
    const std::string version = Entry("format_version");
    if (version != "1" && version != "2") throw std::runtime_error("not written by export-onnx, or by a newer one");
    if (Entry("cache_type") != "float32") throw std::runtime_error("this host runs CPU exports only");
    const std::string task = Entry("task");
    if (!task.empty() && task != "generate") throw std::runtime_error("this file is made to " + task);
    const std::string file = Entry("data_file"), id = Entry("data_id");
    weights_ = file.empty() ? path : path.parent_path() / file;
    if (file.empty()) return;
    std::string tail(id.size(), '\0');
    const auto size = static_cast<std::streamoff>(id.size());
    std::ifstream(weights_, std::ios::binary).seekg(-size, std::ios::end).read(tail.data(), size);
    if (tail != id) throw std::runtime_error(file + " is cut short or from another export");
  }

  // Empty if there is none.
  [[nodiscard]] std::string Entry(const std::string& key) const {
    const auto found = metadata_.find("qwen_onnx." + key);
    return found == metadata_.end() ? "" : found->second;
  }
  [[nodiscard]] int64_t Number(const std::string& key) const { return std::stoll(Entry(key)); }
  [[nodiscard]] int64_t SampledIds() const { return Number(Number("sampled_ids") > 0 ? "sampled_ids" : "vocab_size"); }
  [[nodiscard]] const std::filesystem::path& weights() const { return weights_; }

  // The length of the prompt and its longest answer.
  [[nodiscard]] int64_t Capacity(const Ids& prompt, int64_t max_new) const {
    const auto length = static_cast<int64_t>(prompt.size());
    const int64_t capacity = std::min(length + max_new, Number("max_positions")), vocabulary = Number("vocab_size");
    if (length == 0 || length >= capacity) throw std::runtime_error("the prompt is empty, or leaves no room");
    for (const int64_t id : prompt) {
      if (id < 0 || id >= vocabulary) throw std::runtime_error(std::to_string(id) + " is outside the vocabulary");
    }
    return capacity;
  }

 private:
  std::map<std::string, std::string> metadata_;
  std::filesystem::path weights_;
};

// A tensor over memory that the caller keeps.
template <typename Value>
Ort::Value View(Value* data, const Ids& shape) {
  static const auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  return Ort::Value::CreateTensor(memory, data, CountOf(shape), shape.data(), shape.size());
}
