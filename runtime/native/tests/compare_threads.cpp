// Runs each operator on several threads, and holds its bits to those of one. Under TSan it also finds races.
#include <algorithm>
#include <cstdio>
#include <thread>

#include "core/experts.h"
#include "core/head.h"
#include "core/thread_pool.h"
#include "kernels/select.h"
#include "tests/random_layers.h"

namespace qwen {
namespace {

constexpr Index kThreads = 3;

// Neighbouring tasks never share a thread, and nothing orders them, so TSan sees a race however they are timed.
void RunScattered(Index count, const Task& task) {
  std::vector<std::thread> threads;
  for (Index first = 0; first < std::min(count, kThreads); ++first) {
    threads.emplace_back([&, first] {
      for (Index number = first; number < count; number += kThreads) task(number);
    });
  }
  for (std::thread& thread : threads) thread.join();
}

// Each task gives up its core, or on a busy machine the caller would do them all before a worker woke.
Machine OnPool(const Kernels& kernels, ThreadPool& pool) {
  const auto run = [&pool](Index count, const Task& task) {
    pool.Run(count, [&](Index number) {
      std::this_thread::sleep_for(std::chrono::microseconds(1));
      task(number);
    });
  };
  return {kernels, run, [&pool](Extent weights) { pool.WillRead(weights); }};
}

void Append(Floats& all, const Floats& more) { all.insert(all.end(), more.begin(), more.end()); }

// Each case returns all that its operator wrote. This one takes `batch` rows at a time.
Floats ProductsInBatches(const Machine& machine, Index batch) {
  constexpr Index kRows = 139, kColumns = 128;
  RandomLayers random;
  const Floats x = random.Values(kRows * kColumns);
  Floats all;
  std::vector<AnySpec> specs;
  for (const Index bits : {4, 5, 6, 8})
    specs.emplace_back(random.AddMatrix(bits == 4 ? 96 : 70, kColumns, bits, 64, bits == 8));
  specs.emplace_back(random.AddFloatMatrix(96, kColumns, FloatForm::kIndexed));
  specs.emplace_back(random.AddFloatMatrix(70, kColumns, FloatForm::kFloat16, false));
  for (size_t number = 0; number < specs.size(); ++number) {
    PackedMatrix matrix(specs[number], number % 4 == 0 ? Gating::kHalves : Gating::kNone);
    matrix.Pack(machine, random.file(), kAbsent);
    for (Index first = 0; first < kRows; first += batch) {
      const Index rows = std::min(batch, kRows - first);
      const auto row_of = [&](Index row, float*) { return &x[(first + row) * kColumns]; };
      Floats out(rows * matrix.outputs());
      matrix.Multiply(machine, row_of, rows, number == 2 ? 3 : 1, out.data());
      Append(all, out);
    }
  }
  return all;
}

Floats Products(const Machine& machine) { return ProductsInBatches(machine, kLargestDimension); }

Floats Mixture(const Machine& machine) {
  constexpr Index kCount = 5, kWidth = 64, kSize = 32;
  RandomLayers random;
  Experts experts({.count = kCount,
                   .active = 2,
                   .normalized = true,
                   .router = random.AddFloats(kWidth * kCount),
                   .shared_gate = random.AddFloats(kWidth),
                   .gate_up = random.AddMatrix(kCount * 2 * kSize, kWidth, 4, 32),
                   .down = random.AddMatrix(kCount * kWidth, kSize, 8, 32)});
  experts.Load(machine, random.file());
  Floats all;
  for (const Index tokens : {1, 50}) {
    const Floats x = random.Values(tokens * kWidth), shared = random.Values(tokens * kWidth);
    Floats out(x.size());
    experts.Run(machine, x.data(), shared.data(), tokens, 1, out.data());
    Append(all, out);
  }
  return all;
}

// Three sequences. The second goes on from the first one's two leading pages, in the very step that writes them.
Floats Attend(const Machine& machine, Element element) {
  constexpr int32_t kOwnPages = 20, kPages = 3 * kOwnPages;
  constexpr Index kHeadDim = 32, kKvHeads = 2;
  const std::vector<Span> steps[] = {{{0, 70, 0, 0}, {64, 9, 0, kOwnPages}},
                                     {{70, 3, 0, 0}, {0, 530, 0, 2 * kOwnPages}},  // many chunks
                                     {{530, 40, 0, 2 * kOwnPages}},                // a few, over several segments
                                     {{570, 1, 0, 2 * kOwnPages}},
                                     {{73, 1, 0, 0}, {73, 2, 0, kOwnPages}, {571, 1, 0, 2 * kOwnPages}}};
  std::vector<int32_t> table(kPages);
  std::iota(table.begin(), table.end(), 0);
  std::copy_n(table.begin(), 2, table.begin() + kOwnPages);
  RandomLayers random;
  const Attention layer = random.MakeAttention(4 * kKvHeads, kKvHeads, kHeadDim, element);
  const Index page_bytes = kKvHeads * Tile::Bytes(kHeadDim, element);
  const Buffer pool(kPages * page_bytes);
  Floats all;
  for (const std::vector<Span>& step : steps) {
    const Spans spans(step.data(), static_cast<Index>(step.size()));
    const Floats qkv = random.Values(spans.tokens() * layer.spec().input_width());
    const Floats cos = random.Values(spans.tokens() * layer.spec().pairs()), sin(cos.rbegin(), cos.rend());
    Floats out(spans.tokens() * layer.spec().output_width());
    layer.Run(machine,
              {qkv.data(), cos.data(), sin.data(), spans, table.data(), kPages, pool.data(), kPages, page_bytes},
              out.data());
    Append(all, out);
  }
  return all;
}

// Two spans read one state, as branches of a prompt do.
Floats Recur(const Machine& machine) {
  constexpr Index kStates = 5;
  const Span step[] = {{4, 70, 0, 0}, {4, 1, 0, 0}, {9, 2, 0, 0}};
  const int32_t table[] = {0, 1, 0, 2, 3, 4};
  RandomLayers random;
  const DeltaNet layer = random.MakeDeltaNet(2, 4, 64);
  const Index floats = layer.spec().layer_floats();
  Floats all;
  for (const Spans& spans : {Spans(step, 3), Spans(step, 1), Spans(step + 1, 1)}) {
    const Floats mixed = random.Values(spans.tokens() * layer.spec().input_width());
    Floats states = random.Values(kStates * floats), out(spans.tokens() * layer.spec().values());
    layer.Run(machine, {mixed.data(), spans, table, states.data(), kStates, floats}, out.data());
    Append(all, out);
    Append(all, states);
  }
  return all;
}

Floats Head(const Machine& machine) {
  constexpr Index kVocabulary = 20011, kWidth = 32, kListed = 64;
  RandomLayers random;
  const MatrixSpec spec = random.AddMatrix(kVocabulary, kWidth, 8, kWidth);
  const StoredMatrix table(spec, random.file());
  Floats all;
  for (const Index rows : {1, 5}) {
    const Floats hidden = random.Values(rows * kWidth);
    Floats logits = random.Values(rows * kVocabulary), listed(rows * kListed), bounds(rows);
    std::vector<int32_t> ids(listed.size());
    Shortlist(machine, logits.data(), rows, kVocabulary, {&table, hidden.data(), kWidth},
              {kListed, ids.data(), listed.data(), bounds.data()});
    for (const Floats& part : {logits, listed, bounds, Floats(ids.begin(), ids.end())}) Append(all, part);
  }
  return all;
}

// NaN is equal to nothing, so a case that gives it fails.
bool Check(const Kernels& kernels) {
  const struct {
    const char* name;
    Floats (*run)(const Machine&);
  } cases[] = {{"products", Products},
               {"experts", Mixture},
               {"fp32 attention", [](const Machine& machine) { return Attend(machine, Element::kFloat); }},
               {"fp16 attention", [](const Machine& machine) { return Attend(machine, Element::kHalf); }},
               {"int8 attention", [](const Machine& machine) { return Attend(machine, Element::kInt8); }},
               {"DeltaNet", Recur},
               {"the head", Head}};
  ThreadPool pool(kThreads, std::chrono::microseconds(50));  // so that its threads both spin and sleep
  const Machine alone = OneThread(kernels), scattered{kernels, RunScattered}, pooled = OnPool(kernels, pool);
  for (const auto& [name, run] : cases) {
    const Floats expected = run(alone);
    if (run(scattered) == expected && run(pooled) == expected) continue;
    std::printf("%s: threads change the result of %s\n", kernels.name, name);
    return false;
  }
  if (Products(alone) != ProductsInBatches(alone, 1)) {
    std::printf("%s: a row's product depends on its batch\n", kernels.name);
    return false;
  }
  std::printf("%s gives the same bits on one thread and on %d\n", kernels.name, static_cast<int>(kThreads));
  return true;
}

}  // namespace
}  // namespace qwen

// Tests the set that this processor picks. An argument says which that must be.
int main(int count, char** arguments) {
  const qwen::Kernels& kernels = *qwen::UsableKernels().front();
  if (count > 1 && std::strcmp(kernels.name, arguments[1]) != 0) {
    std::printf("%s was picked, not %s\n", kernels.name, arguments[1]);
    return 1;
  }
  return qwen::Check(kernels) ? 0 : 1;
}
