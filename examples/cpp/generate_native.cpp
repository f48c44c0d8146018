// Greedy decoding on the native kernels, on Linux or macOS. docs/reference/file.md describes their graph.
//   generate_native libqwen_kernels.so MODEL.onnx 1,2,3 [MAX_NEW_TOKENS] [THREADS]
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cmath>
#include <iostream>
#include <numeric>
#include <string_view>

#include "host.h"

constexpr int64_t kPageTokens = 32;

std::string DecodeBase64(std::string_view text) {
  constexpr std::string_view kDigits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string bytes;
  unsigned held = 0, bits = 0;
  for (const char digit : text.substr(0, text.find('='))) {
    held = held << 6 | kDigits.find(digit);
    bits += 6;
    if (bits >= 8) bytes += static_cast<char>(held >> (bits -= 8));
  }
  return bytes;
}

// Mapped until the program ends.
Ort::Value MapFile(const std::filesystem::path& path) {
  const auto size = static_cast<int64_t>(std::filesystem::file_size(path));
  const int descriptor = open(path.c_str(), O_RDONLY);
  void* bytes = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  close(descriptor);
  if (bytes == MAP_FAILED) throw std::runtime_error("cannot map " + path.string());
  return View(static_cast<uint8_t*>(bytes), {size});
}

void Generate(const char* library, const std::filesystem::path& path, Ids tokens, int64_t max_new, int threads) {
  Ort::Env env(ORT_LOGGING_LEVEL_ERROR);
  env.DisableTelemetryEvents();
  const Export file(path);
  const std::string graph = DecodeBase64(file.Entry("native_graph")), cache_type = file.Entry("native_cache_type");
  if (graph.empty()) throw std::runtime_error("this file has no native graph: " + file.Entry("stock_only"));

  Ort::SessionOptions options;
  // Given a count, the library uses threads of its own. With 0, it uses ONNX Runtime's.
  options.AddConfigEntry("qwen_onnx.threads", std::to_string(threads).c_str());
  options.SetIntraOpNumThreads(threads > 0 ? 1 : 0).DisableMemPattern().RegisterCustomOpsLibrary(library);
  options.AddConfigEntry("qwen_onnx.cache_type", cache_type.c_str());
  options.AddConfigEntry("qwen_onnx.weights_are_mapped", "1");
  Ort::Session session(env, graph.data(), graph.size(), options);

  // One sequence, so the page table just counts up.
  const Ids stop_ids = ParseIds(file.Entry("stop_ids"));
  const int64_t capacity = file.Capacity(tokens, max_new), pages = (capacity + kPageTokens - 1) / kPageTokens;
  const int64_t tile_bytes = 2 * kPageTokens * file.Number("head_dim") * (cache_type == "fp32" ? 4 : 2);
  const auto recurrent = static_cast<int64_t>(ParseIds(file.Entry("recurrent_layers")).size());
  const int64_t page_bytes = (file.Number("layers") - recurrent) * file.Number("kv_heads") * tile_bytes;
  const int64_t sampled = file.SampledIds();
  std::vector<uint8_t> cache(pages * page_bytes);
  std::vector<int32_t> table(pages);
  std::iota(table.begin(), table.end(), 0);
  Ort::IoBinding binding(session);
  binding.BindInput("weights", MapFile(file.weights()));
  binding.BindInput("cache", View(cache.data(), {pages, page_bytes}));
  binding.BindInput("page_table", View(table.data(), {pages}));
  // A hybrid reads one state and writes the other, by turns.
  const int64_t state_floats =
      recurrent * (CountOf(ParseIds(file.Entry("conv_shape"))) + CountOf(ParseIds(file.Entry("recurrent_shape"))));
  std::vector<float> states(2 * state_floats);
  int32_t state_table[] = {0, 1};
  if (recurrent > 0) {
    binding.BindInput("states", View(states.data(), {2, state_floats}));
    binding.BindInput("state_table", View(state_table, {1, 2}));
  }
  std::vector<float> logits(file.Number("vocab_size"));
  float bound = 0;
  binding.BindOutput("logits", View(logits.data(), {1, file.Number("vocab_size")}));
  binding.BindOutput("shortlist_bound", View(&bound, {1, 1}));

  for (int64_t fed = 0; static_cast<int64_t>(tokens.size()) < capacity;) {
    const int64_t count = std::min(static_cast<int64_t>(tokens.size()) - fed, kPrefillChunk);
    int32_t span[] = {static_cast<int32_t>(fed), static_cast<int32_t>(count), 1, 0};
    binding.BindInput("input_ids", View(tokens.data() + fed, {count}));
    binding.BindInput("spans", View(span, {1, 4}));
    session.Run(Ort::RunOptions{}, binding);
    std::swap(state_table[0], state_table[1]);
    fed += count;
    if (fed < static_cast<int64_t>(tokens.size())) continue;
    if (std::isnan(bound)) throw std::runtime_error("non-finite logits");
    tokens.push_back(std::max_element(logits.begin(), logits.begin() + sampled) - logits.begin());
    std::cout << tokens.back() << ' ' << std::flush;
    if (std::count(stop_ids.begin(), stop_ids.end(), tokens.back()) > 0) break;
  }
  std::cout << '\n';
}

int main(int argc, char** argv) try {
  if (argc < 4) throw std::runtime_error("usage: generate_native LIBRARY MODEL.onnx 1,2,3 [MAX_NEW_TOKENS] [THREADS]");
  Generate(argv[1], argv[2], ParseIds(argv[3]), argc > 4 ? std::stoll(argv[4]) : 256,
           argc > 5 ? std::stoi(argv[5]) : 0);
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
