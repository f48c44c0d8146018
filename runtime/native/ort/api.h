// The part of ONNX Runtime's C API that the library uses, so that it builds without ONNX Runtime's headers.
//
// The API is a table of functions that only grows. tests/check_api.cpp holds all of this to the real header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace qwen::ort {

constexpr uint32_t kApiVersion = 24;

struct Status;
struct SessionOptions;
struct Domain;
struct KernelInfo;
struct KernelContext;
struct Value;
struct KeyValuePairs;
struct Api;

enum ErrorCode : int { kInvalidArgument = 2 };
enum Type : int { kAny = 0, kFloat = 1, kUint8 = 2, kInt32 = 6, kInt64 = 7 };
enum Presence : int { kRequired = 0, kOptional = 1, kVariadic = 2 };
enum MemoryType : int { kDefaultMemory = 0 };

struct ApiBase {
  const Api* (*GetApi)(uint32_t version);
};

struct CustomOp {
  uint32_t version;
  void* CreateKernel;
  const char* (*GetName)(const CustomOp*);
  const char* (*GetExecutionProviderType)(const CustomOp*);
  Type (*GetInputType)(const CustomOp*, size_t);
  size_t (*GetInputTypeCount)(const CustomOp*);
  Type (*GetOutputType)(const CustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const CustomOp*);
  void* KernelCompute;
  void (*KernelDestroy)(void* kernel);
  Presence (*GetInputCharacteristic)(const CustomOp*, size_t);
  Presence (*GetOutputCharacteristic)(const CustomOp*, size_t);
  MemoryType (*GetInputMemoryType)(const CustomOp*, size_t);
  int (*GetVariadicInputMinArity)(const CustomOp*);
  int (*GetVariadicInputHomogeneity)(const CustomOp*);
  int (*GetVariadicOutputMinArity)(const CustomOp*);
  int (*GetVariadicOutputHomogeneity)(const CustomOp*);
  Status* (*CreateKernelV2)(const CustomOp*, const Api*, const KernelInfo*, void** kernel);
  Status* (*KernelComputeV2)(void* kernel, KernelContext*);
  void* later_additions[7];
};

// Name, slot in the table, result and arguments.
#define QWEN_ORT_FUNCTIONS(X)                                                                                      \
  X(CreateStatus, 0, Status*, ErrorCode, const char*)                                                              \
  X(GetErrorMessage, 2, const char*, const Status*)                                                                \
  X(CreateCustomOpDomain, 26, Status*, const char*, Domain**)                                                      \
  X(CustomOpDomain_Add, 27, Status*, Domain*, const CustomOp*)                                                     \
  X(AddCustomOpDomain, 28, Status*, SessionOptions*, Domain*)                                                      \
  X(GetTensorMutableData, 51, Status*, const Value*, void**)                                                       \
  X(KernelInfoGetAttribute_float, 85, Status*, const KernelInfo*, const char*, float*)                             \
  X(KernelInfoGetAttribute_int64, 86, Status*, const KernelInfo*, const char*, int64_t*)                           \
  X(KernelInfoGetAttribute_string, 87, Status*, const KernelInfo*, const char*, char*, size_t*)                    \
  X(KernelContext_GetInputCount, 88, Status*, const KernelContext*, size_t*)                                       \
  X(KernelContext_GetInput, 90, Status*, const KernelContext*, size_t, const Value**)                              \
  X(KernelContext_GetOutput, 91, Status*, KernelContext*, size_t, const int64_t*, size_t, Value**)                 \
  X(ReleaseStatus, 93, void, Status*)                                                                              \
  X(KernelInfoGetAttributeArray_float, 162, Status*, const KernelInfo*, const char*, float*, size_t*)              \
  X(KernelInfoGetAttributeArray_int64, 163, Status*, const KernelInfo*, const char*, int64_t*, size_t*)            \
  X(KernelContext_ParallelFor, 274, Status*, const KernelContext*, void (*)(void*, size_t), size_t, size_t, void*) \
  X(GetKeyValue, 297, const char*, const KeyValuePairs*, const char*)                                              \
  X(ReleaseKeyValuePairs, 300, void, KeyValuePairs*)                                                               \
  X(KernelInfo_GetConfigEntries, 391, Status*, const KernelInfo*, KeyValuePairs**)                                 \
  X(GetTensorElementTypeAndShapeDataReference, 414, Status*, const Value*, Type*, const int64_t**, size_t*)

struct Functions {
  explicit Functions(const Api* api) : table(reinterpret_cast<void* const*>(api)) {}

  void* const* table;
#define QWEN_DECLARE(name, slot, Result, ...) \
  Result (*name)(__VA_ARGS__) = reinterpret_cast<decltype(name)>(table[slot]);
  QWEN_ORT_FUNCTIONS(QWEN_DECLARE)
#undef QWEN_DECLARE
};

}  // namespace qwen::ort
