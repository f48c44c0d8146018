cmake_minimum_required(VERSION 3.18)
project(qwen_onnx_kernels CXX)
include(CheckCXXSourceCompiles)

option(QWEN_TESTS "Build the tests of the kernels" OFF)
option(QWEN_SANITIZE "Build with ASan and UBSan" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)  # with designated initializers, which GCC and Clang take there too
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
include_directories(.)
# A multiply and an add fuse only where the code says so, or tiles of different sizes could round differently.
add_compile_options(-Wall -Wextra -ffp-contract=off -fno-math-errno -fno-strict-aliasing)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  add_compile_options(-Wno-uninitialized -Wno-maybe-uninitialized)  # GCC 12 says these of its own intrinsics
endif()
if(QWEN_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all -DQWEN_NO_UNROLL)
  add_link_options(-fsanitize=address,undefined)
endif()

add_library(kernels STATIC kernels/scalar.cpp kernels/select.cpp)

# The vector kernels once more, for one instruction set, if the compiler can target it.
function(add_instruction_set name table macro)
  string(JOIN " " CMAKE_REQUIRED_FLAGS ${ARGN})
  check_cxx_source_compiles("#ifndef ${macro}\n#error\n#endif\nint main() {}" can_target_${name})
  if(can_target_${name})
    add_library(${name} OBJECT kernels/vectorized.cpp)
    target_compile_options(${name} PRIVATE ${ARGN})
    target_compile_definitions(${name} PRIVATE QWEN_TABLE=${table} QWEN_NAME="${name}")
    string(TOUPPER ${name} upper)
    target_compile_definitions(kernels PRIVATE QWEN_HAS_${upper})
    target_sources(kernels PRIVATE $<TARGET_OBJECTS:${name}>)
  endif()
endfunction()

add_instruction_set(avx512_vnni kAvx512Vnni __AVX512VNNI__ -mavx512f -mavx512bw -mavx512vl -mavx512vnni -mfma -mf16c)
add_instruction_set(avx_vnni kAvxVnni __AVXVNNI__ -mavx2 -mavxvnni -mfma -mf16c)
add_instruction_set(avx2 kAvx2 __AVX2__ -mavx2 -mfma -mf16c)
add_instruction_set(neon_dot kNeonDot __ARM_FEATURE_DOTPROD -march=armv8.2-a+dotprod)

file(GLOB operators CONFIGURE_DEPENDS core/*.cpp ort/*.cpp)
add_library(qwen_kernels MODULE ${operators})
target_link_libraries(qwen_kernels PRIVATE kernels)
set_target_properties(qwen_kernels PROPERTIES SUFFIX .so)

if(QWEN_TESTS)
  add_executable(compare_kernels tests/compare_kernels.cpp)
  target_link_libraries(compare_kernels PRIVATE kernels)
endif()
