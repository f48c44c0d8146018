cmake_minimum_required(VERSION 3.18)
project(qwen_onnx_host CXX)

# Point CMAKE_PREFIX_PATH at conda-forge's onnxruntime-cpp, or at an unpacked ONNX Runtime release.
find_path(ORT_INCLUDE onnxruntime_cxx_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session REQUIRED)
find_library(ORT_LIBRARY onnxruntime REQUIRED)

# conda-forge's build needs the libstdc++ that lies beside it, which may be newer than the compiler's.
get_filename_component(ORT_LIBRARY_DIR ${ORT_LIBRARY} DIRECTORY)

foreach(host generate generate_native)
  add_executable(${host} ${host}.cpp)
  target_compile_features(${host} PRIVATE cxx_std_17)
  target_include_directories(${host} PRIVATE ${ORT_INCLUDE})
  target_link_libraries(${host} PRIVATE ${ORT_LIBRARY})
  target_link_directories(${host} PRIVATE ${ORT_LIBRARY_DIR})
endforeach()
