// Greedy decoding of an export on the CPU, with the KV cache bound in place. Token ids in, token ids out.
//   generate MODEL.onnx 1,2,3 [MAX_NEW_TOKENS] [THREADS]
//   generate MODEL.onnx --check
#include <chrono>
#include <cmath>
#include <iostream>
#include <regex>

#include "host.h"

Ids Generate(Ort::Session& session, const Export& file, Ids tokens, int64_t max_new) {
  const Ids stop_ids = ParseIds(file.Entry("stop_ids"));
  const int64_t vocab = file.Number("vocab_size"), sampled = file.SampledIds();
  const int64_t prompt = tokens.size(), capacity = file.Capacity(tokens, max_new);
  Ort::IoBinding binding(session);

  // One buffer is both past and present, so a step copies no cache.
  std::vector<std::vector<float>> buffers;
  const auto bind = [&](const std::string& past_prefix, const std::string& name, Ids shape) {
    shape.insert(shape.begin(), 1);
    const Ort::Value buffer = View(buffers.emplace_back(CountOf(shape)).data(), shape);
    binding.BindInput((past_prefix + name).c_str(), buffer);
    binding.BindOutput(("present." + name).c_str(), buffer);
  };
  const Ids recurrent = ParseIds(file.Entry("recurrent_layers"));
  for (int64_t layer = 0; layer < file.Number("layers"); ++layer) {
    const std::string number = std::to_string(layer);
    if (std::count(recurrent.begin(), recurrent.end(), layer) > 0) {
      bind("past.", number + ".conv", ParseIds(file.Entry("conv_shape")));
      bind("past.", number + ".recurrent", ParseIds(file.Entry("recurrent_shape")));
    } else {
      const Ids shape{file.Number("kv_heads"), capacity, file.Number("head_dim")};
      bind("past_key_values.", number + ".key", shape);
      bind("past_key_values.", number + ".value", shape);
    }
  }
  int64_t keep = 1, fed = 0;
  Ids mask(capacity, 1);
  std::vector<float> logits(vocab);
  binding.BindInput("num_logits_to_keep", View(&keep, {}));
  binding.BindOutput("logits", View(logits.data(), {1, 1, vocab}));

  tokens.reserve(capacity);
  auto first_token_at = std::chrono::steady_clock::now();
  while (static_cast<int64_t>(tokens.size()) < capacity) {
    const int64_t count = std::min<int64_t>(tokens.size() - fed, kPrefillChunk);
    binding.BindInput("input_ids", View(tokens.data() + fed, {1, count}));
    fed += count;
    binding.BindInput("attention_mask", View(mask.data(), {1, fed}));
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
  return {tokens.begin() + prompt, tokens.end()};
}

void CheckVectors(Ort::Session& session, const Export& file) {
  const std::string vectors = file.Entry("test_vectors");
  const std::regex pair(R"("ids": (\[[\d, ]*\]), "greedy": (\[[\d, ]*\]))");
  int count = 0;
  for (std::sregex_iterator found(vectors.begin(), vectors.end(), pair), end; found != end; ++found, ++count) {
    const Ids greedy = ParseIds(found->str(2));
    if (!greedy.empty() && Generate(session, file, ParseIds(found->str(1)), greedy.size()) != greedy) {
      throw std::runtime_error("the model fails a test vector, which expects " + found->str(2));
    }
  }
  if (count == 0) throw std::runtime_error("this export has no test vectors");
  std::cout << count << " test vectors agree\n";
}
int main(int argc, char** argv) try {
  if (argc < 3) throw std::runtime_error("usage: generate MODEL.onnx 1,2,3 [MAX_NEW_TOKENS] [THREADS]");
  Ort::Env env(ORT_LOGGING_LEVEL_ERROR);
  env.DisableTelemetryEvents();
  Ort::SessionOptions options;
  options.SetIntraOpNumThreads(argc > 4 ? std::stoi(argv[4]) : 0).DisableMemPattern();
  const std::filesystem::path path = argv[1];
  const Export file(path);
  Ort::Session session(env, path.c_str(), options);
  if (std::string(argv[2]) == "--check") {
    CheckVectors(session, file);
  } else {
    Generate(session, file, ParseIds(argv[2]), argc > 3 ? std::stoll(argv[3]) : 256);
  }
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
