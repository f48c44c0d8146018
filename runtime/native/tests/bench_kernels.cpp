// Times single operators on one thread, and prints each one's share of what the processor could do at best.
//
//   bench_kernels [instruction set, or best] [regular expression for the names]
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <deque>
#include <regex>
#include <string>

#include "core/packed_matrix.h"
#include "kernels/select.h"
#include "tests/limits.h"
#include "tests/random_layers.h"

namespace qwen {

extern const LimitLoops QWEN_ALL_LOOPS;

namespace {

using std::to_string;

constexpr Index kColdBytes = 256 << 20;  // what is read in turn from this much has left the caches
constexpr Index kPrefillRows = 256, kOutputs = 2048;

// Of one call. Each pass calls work(0) to work(copies - 1), and the fastest pass counts.
double Seconds(Index copies, const Task& work) {
  using Clock = std::chrono::steady_clock;
  const auto end = Clock::now() + std::chrono::milliseconds(60);
  std::chrono::duration<double> least = std::chrono::hours(1);
  for (int pass = 0; pass < 3 || Clock::now() < end; ++pass) {
    const auto start = Clock::now();
    for (Index copy = 0; copy < copies; ++copy) work(copy);
    least = std::min<decltype(least)>(least, Clock::now() - start);
  }
  return least.count() / static_cast<double>(copies);
}

double Rate(const std::function<Index()>& loop) {
  Index done = 0;
  const double seconds = Seconds(1, [&](Index) { done = loop(); });
  return static_cast<double>(done) / seconds;
}

// A few rows wait on memory, so they take turns over many copies of what they read.
Index Copies(Index rows, Index bytes) { return rows < kPrefillRows ? DivideUp(kColdBytes, bytes) : 1; }

class Bench {
 public:
  Bench(const Kernels& kernels, const LimitLoops& loops, const char* filter)
      : machine_(OneThread(kernels)), loops_(loops), filter_(filter), memory_(kColdBytes) {
    std::fill_n(memory_.data(), kColdBytes, 1);
    std::printf("%s, a second: %.1f GB read, %.0f G int8, %.0f G int16 or %.0f G float multiply-adds\n\n", kernels.name,
                ReadRate() / 1e9, Rate(loops.int8) / 1e9, Rate(loops.int16) / 1e9, Rate(loops.floats) / 1e9);
    std::printf("%-48s %9s %7s %7s  share of the nearer limit\n", "", "us", "GB/s", "G/s");
  }

  void TimeProduct(Index bits, Index block, bool zero_points, Index columns, Index rows) const {
    const std::string name = "product int" + to_string(bits) + (zero_points ? "+zeros" : "") +
                             " block=" + to_string(block) + " in=" + to_string(columns) + " rows=" + to_string(rows);
    if (!std::regex_search(name, filter_)) return;
    RandomLayers random;
    const MatrixSpec spec = random.AddMatrix(kOutputs, columns, bits, block, zero_points);
    const Index bytes = kOutputs * (columns * bits / 8 + spec.blocks() * (zero_points ? 3 : 2) + 4);
    TimeMatrix(name, spec, random.file(), bytes, rows, {"int8", loops_.int8});
  }

  void TimeFloatProduct(FloatForm form, Index columns, Index rows) const {
    const char* forms[] = {"fp32", "fp16", "bf16", "12-bit"};
    const std::string name = std::string("product ") + forms[static_cast<int>(form)] + " in=" + to_string(columns) +
                             " rows=" + to_string(rows);
    if (!std::regex_search(name, filter_)) return;
    RandomLayers random;
    const FloatSpec spec = random.AddFloatMatrix(kOutputs, columns, form);
    const Index bytes = kOutputs / kPanelRows * columns / kStepColumns * PlaneCount(form) * LineBytes(form);
    TimeMatrix(name, spec, random.file(), bytes, rows, {"float", loops_.floats});
  }

  void TimeAttention(Index heads, Index kv_heads, Index head_dim, Element element, Index depth, Index rows) const {
    const char* type = element == Element::kFloat ? "fp32" : element == Element::kHalf ? "fp16" : "int8";
    const std::string name = "attention " + to_string(heads) + "/" + to_string(kv_heads) + "x" + to_string(head_dim) +
                             " " + type + " depth=" + to_string(depth) + " rows=" + to_string(rows);
    if (!std::regex_search(name, filter_)) return;
    RandomLayers random;
    const Attention layer = random.MakeAttention(heads, kv_heads, head_dim, element);
    const Index page_bytes = kv_heads * Tile::Bytes(head_dim, element), pages = depth / kPageTokens;
    const Index copies = Copies(rows, pages * page_bytes);
    const Buffer pool(copies * pages * page_bytes);
    const Floats qkv = random.Values(kPrefillRows * layer.spec().input_width());
    const Floats turns = random.Values(kPrefillRows * head_dim);
    Scratch<float> space;
    float* out = space.Take(kPrefillRows * layer.spec().output_width());
    std::vector<int32_t> table(pages);
    const auto step = [&](Index copy, Index start, Index count) {
      // The copies' pages alternate, as a model's layers do.
      for (Index page = 0; page < pages; ++page) table[page] = static_cast<int32_t>(page * copies + copy);
      const Span span{static_cast<int32_t>(start), static_cast<int32_t>(count), 0, 0};
      layer.Run(machine_,
                {qkv.data(), turns.data(), &turns[turns.size() / 2], Spans(&span, 1), table.data(), pages, pool.data(),
                 copies * pages, page_bytes},
                out);
    };
    step(0, 0, kPageTokens);
    for (Index page = 1; page < copies * pages; ++page)
      std::copy_n(pool.data(), page_bytes, pool.data() + page * page_bytes);
    const double seconds = Seconds(copies, [&](Index copy) { step(copy, depth - rows, rows); });
    Report(name, seconds, pages * page_bytes, 2 * heads * head_dim * rows * (depth - rows / 2),
           element == Element::kFloat ? Limit{"float", loops_.floats} : Limit{"int16", loops_.int16});
  }

  void TimeDeltaNet(Index key_heads, Index value_heads, Index head_dim, Index rows) const {
    const std::string name = "deltanet " + to_string(key_heads) + "/" + to_string(value_heads) + "x" +
                             to_string(head_dim) + " rows=" + to_string(rows);
    if (!std::regex_search(name, filter_)) return;
    RandomLayers random;
    const DeltaNet layer = random.MakeDeltaNet(key_heads, value_heads, head_dim);
    const Index floats = layer.spec().layer_floats(), bytes = 2 * floats * static_cast<Index>(sizeof(float));
    const Index copies = Copies(rows, bytes);
    const Buffer pool(copies * bytes);
    std::fill_n(reinterpret_cast<float*>(pool.data()), 2 * copies * floats, 0.1F);
    const Floats mixed = random.Values(rows * layer.spec().input_width());
    Scratch<float> space;
    float* out = space.Take(rows * layer.spec().values());
    const Span span{1, static_cast<int32_t>(rows), 0, 0};
    const double seconds = Seconds(copies, [&](Index copy) {
      const int32_t states[] = {static_cast<int32_t>(2 * copy), static_cast<int32_t>(2 * copy + 1)};
      layer.Run(machine_,
                {mixed.data(), Spans(&span, 1), states, reinterpret_cast<float*>(pool.data()), 2 * copies, floats},
                out);
    });
    // Each element of the state is read for the key, updated, and read for the query.
    Report(name, seconds, bytes, 3 * rows * value_heads * head_dim * head_dim, {"float", loops_.floats});
  }

 private:
  struct Limit {
    const char* name;
    Index (*loop)();
  };

  void TimeMatrix(const std::string& name, const AnySpec& spec, const WeightFile& file, Index bytes, Index rows,
                  Limit arithmetic) const {
    const Index copies = Copies(rows, bytes);
    std::deque<PackedMatrix> matrices;
    for (Index copy = 0; copy < copies; ++copy) matrices.emplace_back(spec, Gating::kNone);
    for (PackedMatrix& matrix : matrices) matrix.Pack(machine_, file, kAbsent);
    const Index columns = matrices[0].inputs();
    Floats x = RandomLayers().Values(rows * columns);
    for (float& value : x) value *= std::abs(value);  // real inputs are mostly far below their largest
    Scratch<float> space;
    float* out = space.Take(rows * kOutputs);
    const auto row_of = [&](Index row, float*) { return &x[row * columns]; };
    const double seconds =
        Seconds(copies, [&](Index copy) { matrices[copy].Multiply(machine_, row_of, rows, 1, out); });
    Report(name, seconds, bytes, rows * kOutputs * columns, arithmetic);
  }

  [[nodiscard]] double ReadRate() const {
    return Rate([this] { return loops_.read(memory_.data(), kColdBytes); });
  }

  // The limits are measured again beside each kernel, since they drift on a shared machine.
  void Report(const std::string& name, double seconds, Index bytes, Index multiply_adds, Limit arithmetic) const {
    const double byte_rate = static_cast<double>(bytes) / seconds, rate = static_cast<double>(multiply_adds) / seconds;
    const double of_memory = byte_rate / ReadRate();
    const double of_arithmetic = rate / Rate(arithmetic.loop);
    std::printf("%-48s %9.1f %7.1f %7.1f  %3.0f%% of %s\n", name.c_str(), seconds * 1e6, byte_rate / 1e9, rate / 1e9,
                100 * std::max(of_memory, of_arithmetic), of_memory > of_arithmetic ? "memory" : arithmetic.name);
  }

  Machine machine_;
  LimitLoops loops_;
  std::regex filter_;
  Buffer memory_;
};

void TimeAll(const Bench& bench) {
  for (const Index rows : {Index{1}, Index{8}, kPrefillRows}) {
    for (const Index bits : {4, 5, 6, 8}) {
      for (const Index block : {128, 64, 32}) bench.TimeProduct(bits, block, false, 1024, rows);
    }
    for (const Index bits : {4, 8}) bench.TimeProduct(bits, 128, true, 1024, rows);
    bench.TimeProduct(4, 128, false, 18944, rows);  // the widest of Qwen2.5-7B
    for (const FloatForm form : {FloatForm::kIndexed, FloatForm::kBfloat16, FloatForm::kFloat16, FloatForm::kFloat32})
      bench.TimeFloatProduct(form, 1024, rows);
    bench.TimeFloatProduct(FloatForm::kIndexed, 4864, rows);
  }
  for (const Index rows : {Index{1}, kPrefillRows}) {
    for (const Index depth : {512, 4096}) {
      for (const Element element : {Element::kFloat, Element::kHalf, Element::kInt8}) {
        bench.TimeAttention(16, 8, 128, element, depth, rows);  // Qwen3-0.6B
        bench.TimeAttention(14, 2, 64, element, depth, rows);   // Qwen2.5-0.5B
      }
    }
    bench.TimeDeltaNet(16, 16, 128, rows);  // Qwen3.5-0.8B
  }
}

}  // namespace
}  // namespace qwen

int main(int count, char** arguments) try {
  using namespace qwen;
  const std::string wanted = count > 1 ? arguments[1] : "best";
  for (const Kernels* kernels : UsableKernels()) {
    for (const LimitLoops& loops : {QWEN_ALL_LOOPS}) {
      if (std::strcmp(kernels->name, loops.name) != 0 || (wanted != "best" && wanted != loops.name)) continue;
      TimeAll(Bench(*kernels, loops, count > 2 ? arguments[2] : ""));
      return 0;
    }
  }
  std::fprintf(stderr, "%s is not a vector instruction set that runs here\n", wanted.c_str());
  return 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
