#include "core/common.h"

#include <string>

namespace qwen {

void Refuse(const char* message, std::initializer_list<Index> values) {
  std::string text = message;
  for (const Index value : values) text.replace(text.find("{}"), 2, std::to_string(value));
  throw std::invalid_argument(text);
}

}  // namespace qwen
