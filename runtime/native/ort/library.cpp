// The library's entry points, and the operators in the form that ONNX Runtime calls.
#include <exception>
#include <new>
#include <optional>
#include <string>

#include "core/pool_lender.h"
#include "core/resize.h"
#include "kernels/select.h"
#include "ort/host_call.h"
#include "ort/operators.h"

namespace qwen {
namespace {

constexpr const char* kDomain = "qwen_onnx";
constexpr uint32_t kCustomOpVersion = 16;  // the first whose kernels can return an error

class Kernel {
 public:
  Kernel(const ort::Functions& api, const ort::KernelInfo* info, const Signature& signature) : api_(api) {
    const Node node(api_, info, signature.name);
    const SessionSettings settings = node.Settings();
    kernels_ = settings.kernels;
    op_ = signature.make(node);
    if (settings.threads > 0) lender_.emplace(settings.threads, settings.patience);
  }

  void Run(ort::KernelContext* context) const {
    const PoolLender::Loan pool = lender_ ? lender_->Lend() : nullptr;
    const HostCall call(api_, context, *kernels_, pool.get());
    op_->Run(call, call.machine());
  }

  [[nodiscard]] const ort::Functions& api() const { return api_; }

 private:
  ort::Functions api_;
  const Kernels* kernels_;
  std::unique_ptr<Runnable> op_;
  std::optional<PoolLender> lender_;
};

template <typename Work>
ort::Status* AsStatus(const ort::Functions& api, const Work& work) {
  try {
    work();
    return nullptr;
  } catch (const std::bad_alloc&) {
    return api.CreateStatus(ort::kInvalidArgument, "out of memory");
  } catch (const std::exception& error) {
    return api.CreateStatus(ort::kInvalidArgument, error.what());
  }
}

struct Registered : ort::CustomOp {
  explicit Registered(Signature given) : ort::CustomOp{}, signature(std::move(given)) {
    using Op = const ort::CustomOp*;
    version = kCustomOpVersion;
    GetName = [](Op op) { return Of(op).name; };
    GetExecutionProviderType = [](Op) { return "CPUExecutionProvider"; };
    GetInputType = [](Op op, size_t index) { return Of(op).inputs[index]; };
    GetInputTypeCount = [](Op op) { return Of(op).inputs.size(); };
    GetOutputType = [](Op op, size_t index) { return Of(op).outputs[index]; };
    GetOutputTypeCount = [](Op op) { return Of(op).outputs.size(); };
    GetInputCharacteristic = [](Op op, size_t index) {
      if (Of(op).inputs[index] == ort::kAny) return ort::kVariadic;
      return index < Of(op).required_inputs ? ort::kRequired : ort::kOptional;
    };
    GetOutputCharacteristic = [](Op op, size_t index) {
      return Of(op).outputs[index] == ort::kAny ? ort::kVariadic : ort::kRequired;
    };
    GetVariadicInputMinArity = GetVariadicOutputMinArity = [](Op) { return 1; };
    GetVariadicInputHomogeneity = GetVariadicOutputHomogeneity = [](Op) { return 0; };
    GetInputMemoryType = [](Op, size_t) { return ort::kDefaultMemory; };
    CreateKernelV2 = [](Op op, const ort::Api* table, const ort::KernelInfo* info, void** kernel) {
      const ort::Functions api(table);
      return AsStatus(api, [&] { *kernel = new Kernel(api, info, Of(op)); });
    };
    KernelComputeV2 = [](void* pointer, ort::KernelContext* context) {
      const Kernel& kernel = *static_cast<Kernel*>(pointer);
      return AsStatus(kernel.api(), [&] { kernel.Run(context); });
    };
    KernelDestroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
  }

  static const Signature& Of(const ort::CustomOp* op) { return static_cast<const Registered*>(op)->signature; }

  Signature signature;
};

// Made once and never freed, since any session may still be using it.
ort::Domain* MakeDomain(const ort::Functions& api) {
  std::vector<Signature> signatures = Signatures();
  signatures.push_back(GraphSignature());
  static const auto* const operators = new std::vector<Registered>(signatures.begin(), signatures.end());
  ort::Domain* domain = nullptr;
  Check(api, api.CreateCustomOpDomain(kDomain, &domain));
  for (const Registered& op : *operators) Check(api, api.CustomOpDomain_Add(domain, &op));
  return domain;
}

}  // namespace
}  // namespace qwen

#if defined(_WIN32)
#define QWEN_EXPORT extern "C" __declspec(dllexport)
#else
#define QWEN_EXPORT extern "C" __attribute__((visibility("default")))
#endif

QWEN_EXPORT qwen::ort::Status* RegisterCustomOps(qwen::ort::SessionOptions* options, const qwen::ort::ApiBase* base) {
  using namespace qwen;
  const ort::Api* table = base->GetApi(ort::kApiVersion);
  if (table == nullptr) {
    const auto create_status =
        *reinterpret_cast<const decltype(ort::Functions::CreateStatus)*>(base->GetApi(1));  // slot 0
    return create_status(ort::kInvalidArgument, "the native kernels need ONNX Runtime 1.24 or later");
  }
  const ort::Functions api(table);
  return AsStatus(api, [&] {
    static ort::Domain* const domain = MakeDomain(api);
    Check(api, api.AddCustomOpDomain(options, domain));
  });
}

// The index-th instruction set that this processor can run, fastest first; null past the last.
QWEN_EXPORT const char* QwenInstructionSet(size_t index) {
  const auto usable = qwen::UsableKernels();
  return index < usable.size() ? usable[index]->name : nullptr;
}

// For a host that has no Pillow. Each size is a height and a width. False if memory runs out.
QWEN_EXPORT bool QwenResize(const uint8_t* source, const int64_t* from, uint8_t* target, const int64_t* to) {
  try {
    qwen::Resize(source, {from[0], from[1]}, target, {to[0], to[1]});
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }
}
