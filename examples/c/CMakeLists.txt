cmake_minimum_required(VERSION 3.18)
project(chat C)

find_package(qwen_onnx REQUIRED)
add_executable(chat chat.c)
target_link_libraries(chat PRIVATE qwen_onnx::qwen_onnx)
