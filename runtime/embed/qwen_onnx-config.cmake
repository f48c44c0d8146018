# find_package(qwen_onnx), with this folder in CMAKE_PREFIX_PATH; then link qwen_onnx::qwen_onnx.
if(NOT TARGET qwen_onnx::qwen_onnx)
  add_library(qwen_onnx::qwen_onnx SHARED IMPORTED)
  set_target_properties(qwen_onnx::qwen_onnx PROPERTIES
    INTERFACE_INCLUDE_DIRECTORIES "${CMAKE_CURRENT_LIST_DIR}"
    IMPORTED_LOCATION "${CMAKE_CURRENT_LIST_DIR}/${CMAKE_SHARED_LIBRARY_PREFIX}qwen_onnx${CMAKE_SHARED_LIBRARY_SUFFIX}"
    IMPORTED_IMPLIB "${CMAKE_CURRENT_LIST_DIR}/qwen_onnx.dll.lib")
endif()
