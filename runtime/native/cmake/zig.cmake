# A CMake toolchain: zig's Clang, which carries every system's headers and links its own libc++ statically.
#   cmake --toolchain cmake/zig.cmake -DZIG=/path/to/zig -DZIG_TARGET=x86_64-linux-gnu.2.28
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES ZIG ZIG_TARGET)
# To link a probe, zig would first build a second libc++.
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
set(CMAKE_CXX_COMPILER_ID_FLAGS_ALWAYS -c)

string(REGEX MATCH "^[^-]+" CMAKE_SYSTEM_PROCESSOR ${ZIG_TARGET})
if(ZIG_TARGET MATCHES windows)
  set(CMAKE_SYSTEM_NAME Windows)
  set(CMAKE_RC_COMPILER ${ZIG})  # CMake asks for these two, and does not run them
elseif(ZIG_TARGET MATCHES macos)
  set(CMAKE_SYSTEM_NAME Darwin)
  set(CMAKE_INSTALL_NAME_TOOL ${ZIG})
else()
  set(CMAKE_SYSTEM_NAME Linux)
endif()

set(CMAKE_CXX_COMPILER ${ZIG} c++ -target ${ZIG_TARGET})
set(CMAKE_CXX_FLAGS_INIT "-g0 -fomit-frame-pointer")  # zig's defaults are the opposite
set(CMAKE_SHARED_LINKER_FLAGS_INIT -s)
set(CMAKE_AR ${ZIG})
set(CMAKE_CXX_CREATE_STATIC_LIBRARY "<CMAKE_AR> ar qcs <TARGET> <OBJECTS>")
set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)

# zig takes no -march for Arm.
if(ZIG_TARGET MATCHES macos)
  set(QWEN_ARM_FLAG -mcpu=apple_m1 CACHE STRING "")
else()
  set(QWEN_ARM_FLAG -mcpu=generic+v8_2a CACHE STRING "")
endif()
