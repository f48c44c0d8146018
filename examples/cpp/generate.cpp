// Greedy decoding of an export on the CPU, with the KV cache bound in place. Token ids in, token ids out.
//   generate MODEL.onnx 1,2,3 [MAX_NEW_TOKENS] [THREADS]
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <sstream>

using Ids = std::vector<int64_t>;
constexpr int64_t kPrefillChunk = 512;

// Reads "1,2,3" and JSON's "[1, 2, 3]".
Ids ParseIds(std::string text) {
  std::replace_if(text.begin(), text.end(), [](char c) { return c == ',' || c == '[' || c == ']'; }, ' ');
  std::istringstream stream(text);
  Ids ids;
  for (int64_t id; stream >> id;) ids.push_back(id);
  if (!stream.eof()) throw std::runtime_error("not a list of whole numbers: " + text);
  return ids;
}

std::string Entry(const Ort::Session& session, const std::string& key) {
  Ort::AllocatorWithDefaultOptions allocator;
  auto value = session.GetModelMetadata().LookupCustomMetadataMapAllocated(("qwen_onnx." + key).c_str(), allocator);
  if (!value) throw std::runtime_error("not written by export-onnx: no qwen_onnx." + key);
  return value.get();
}

void CheckExport(const Ort::Session& session, const std::filesystem::path& path) {
  if (Entry(session, "format_version") != "1") throw std::runtime_error("unknown format version");
  if (Entry(session, "cache_type") != "float32") throw std::runtime_error("this host runs CPU exports only");
  const std::string file = Entry(session, "data_file"), id = Entry(session, "data_id");
  if (file.empty()) return;
  std::string tail(id.size(), '\0');
  std::ifstream data(path.parent_path() / file, std::ios::binary);
  data.seekg(-static_cast<std::streamoff>(id.size()), std::ios::end).read(tail.data(), tail.size());
  if (tail != id) throw std::runtime_error(file + " is cut short or from another export");
}

void Generate(const std::filesystem::path& path, Ids tokens, int64_t max_new, int threads) {
  Ort::Env env(ORT_LOGGING_LEVEL_ERROR);
  env.DisableTelemetryEvents();
  Ort::SessionOptions options;
  options.SetIntraOpNumThreads(threads).DisableMemPattern();
  Ort::Session session(env, path.c_str(), options);
  CheckExport(session, path);
  auto number = [&](const char* key) -> int64_t { return std::stoll(Entry(session, key)); };
  const Ids stop_ids = ParseIds(Entry(session, "stop_ids"));
  const int64_t vocab = number("vocab_size"), sampled = number("sampled_ids") ? number("sampled_ids") : vocab;
  const int64_t prompt = tokens.size(), capacity = std::min(prompt + max_new, number("max_positions"));
  if (prompt == 0 || prompt >= capacity) throw std::runtime_error("the prompt is empty, or leaves no room");
  for (int64_t id : tokens)
    if (id < 0 || id >= vocab) throw std::runtime_error("id " + std::to_string(id) + " is outside the vocabulary");

  auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  auto view = [&](auto* data, size_t count, const Ids& shape) {
    return Ort::Value::CreateTensor(memory, data, count, shape.data(), shape.size());
  };
  Ort::IoBinding binding(session);

  // One buffer is both past and present, so a step copies no cache.
  const Ids shape{1, number("kv_heads"), capacity, number("head_dim")};
  std::vector<std::vector<float>> cache(2 * number("layers"), std::vector<float>(shape[1] * shape[2] * shape[3]));
  for (size_t i = 0; i < cache.size(); ++i) {
    const std::string name = std::to_string(i / 2) + (i % 2 ? ".value" : ".key");
    Ort::Value buffer = view(cache[i].data(), cache[i].size(), shape);
    binding.BindInput(("past_key_values." + name).c_str(), buffer);
    binding.BindOutput(("present." + name).c_str(), buffer);
  }
  int64_t keep = 1, fed = 0;
  Ids mask(capacity, 1);
  std::vector<float> logits(vocab);
  binding.BindInput("num_logits_to_keep", view(&keep, 1, {}));
  binding.BindOutput("logits", view(logits.data(), logits.size(), {1, 1, vocab}));

  tokens.reserve(capacity);
  auto first_token_at = std::chrono::steady_clock::now();
  while (static_cast<int64_t>(tokens.size()) < capacity) {
    const int64_t count = std::min<int64_t>(tokens.size() - fed, kPrefillChunk);
    binding.BindInput("input_ids", view(tokens.data() + fed, count, {1, count}));
    fed += count;
    binding.BindInput("attention_mask", view(mask.data(), fed, {1, fed}));
    session.Run(Ort::RunOptions{}, binding);
    if (fed < prompt) continue;
    if (fed == prompt) first_token_at = std::chrono::steady_clock::now();

    int64_t best = 0;
    float top = logits[0];
    for (int64_t id = 1; id < sampled; ++id)
      if (logits[id] > top) top = logits[best = id];
    if (!std::isfinite(top)) throw std::runtime_error("non-finite logits");
    tokens.push_back(best);
    std::cout << best << ' ' << std::flush;
    if (std::count(stop_ids.begin(), stop_ids.end(), best)) break;
  }
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - first_token_at;
  std::cout << std::endl;
  std::cerr << (fed - prompt) / seconds.count() << " tokens a second\n";
}

int main(int argc, char** argv) try {
  if (argc < 3) throw std::runtime_error("usage: generate MODEL.onnx 1,2,3 [MAX_NEW_TOKENS] [THREADS]");
  Generate(argv[1], ParseIds(argv[2]), argc > 3 ? std::stoll(argv[3]) : 256, argc > 4 ? std::stoi(argv[4]) : 0);
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
