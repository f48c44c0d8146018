// Compiles only if ort/api.h agrees with ONNX Runtime's own header.
#include <onnxruntime_c_api.h>

#include "ort/api.h"

namespace qwen::ort {

template <typename Result, typename... Arguments>
constexpr size_t ArgumentCount(Result (*)(Arguments...)) {
  return sizeof...(Arguments);
}

#define QWEN_CHECK_FUNCTION(name, slot, ...)                       \
  static_assert(offsetof(OrtApi, name) == (slot) * sizeof(void*)); \
  static_assert(ArgumentCount(decltype(OrtApi::name){}) == ArgumentCount(decltype(Functions::name){}));
QWEN_ORT_FUNCTIONS(QWEN_CHECK_FUNCTION)

#define QWEN_CHECK_MEMBER(name) static_assert(offsetof(OrtCustomOp, name) == offsetof(CustomOp, name))
QWEN_CHECK_MEMBER(version);
QWEN_CHECK_MEMBER(GetName);
QWEN_CHECK_MEMBER(GetExecutionProviderType);
QWEN_CHECK_MEMBER(GetInputType);
QWEN_CHECK_MEMBER(GetInputTypeCount);
QWEN_CHECK_MEMBER(GetOutputType);
QWEN_CHECK_MEMBER(GetOutputTypeCount);
QWEN_CHECK_MEMBER(KernelDestroy);
QWEN_CHECK_MEMBER(GetInputCharacteristic);
QWEN_CHECK_MEMBER(GetOutputCharacteristic);
QWEN_CHECK_MEMBER(GetInputMemoryType);
QWEN_CHECK_MEMBER(GetVariadicInputMinArity);
QWEN_CHECK_MEMBER(GetVariadicInputHomogeneity);
QWEN_CHECK_MEMBER(GetVariadicOutputMinArity);
QWEN_CHECK_MEMBER(GetVariadicOutputHomogeneity);
QWEN_CHECK_MEMBER(CreateKernelV2);
QWEN_CHECK_MEMBER(KernelComputeV2);
static_assert(sizeof(OrtCustomOp) <= sizeof(CustomOp));
static_assert(offsetof(OrtApiBase, GetApi) == offsetof(ApiBase, GetApi));

static_assert(kApiVersion <= ORT_API_VERSION && +kInvalidArgument == +ORT_INVALID_ARGUMENT);
static_assert(+kFloat == +ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT && +kUint8 == +ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8);
static_assert(+kInt32 == +ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32 && +kInt64 == +ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64);
static_assert(+kRequired == +INPUT_OUTPUT_REQUIRED && +kOptional == +INPUT_OUTPUT_OPTIONAL);
static_assert(+kVariadic == +INPUT_OUTPUT_VARIADIC && +kAny == +ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED);
static_assert(+kDefaultMemory == +OrtMemTypeDefault);

}  // namespace qwen::ort
