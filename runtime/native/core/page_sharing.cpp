#include "core/page_sharing.h"

#include <algorithm>
#include <tuple>
#include <vector>

#include "core/segment.h"

namespace qwen {
namespace {

struct PageWrite {
  int32_t page;
  Range slots;
  const Span* span;
};

// By page, and within a page by slot.
std::vector<PageWrite> SortedWrites(const Spans& spans, const int32_t* page_table) {
  std::vector<PageWrite> writes;
  for (const Span& span : spans) {
    for (Index at = span.start; at < span.end(); at = RoundUp(at + 1, kPageTokens)) {
      const Index slot = at % kPageTokens;
      const Range slots{slot, std::min(slot + span.end() - at, kPageTokens)};
      writes.push_back({page_table[span.first_page + at / kPageTokens], slots, &span});
    }
  }
  std::sort(writes.begin(), writes.end(), [](const PageWrite& a, const PageWrite& b) {
    return std::tie(a.page, a.slots.begin) < std::tie(b.page, b.slots.begin);
  });
  return writes;
}

}  // namespace

bool WritesSharedPage(const Spans& spans, const int32_t* page_table) {
  const std::vector<PageWrite> writes = SortedWrites(spans, page_table);
  for (size_t index = 1; index < writes.size(); ++index) {
    const PageWrite &before = writes[index - 1], &write = writes[index];
    Require(before.page != write.page || before.slots.end <= write.slots.begin,
            "slot {} of page {} is written twice, by spans {} and {}", write.slots.begin, write.page,
            before.span - spans.begin(), write.span - spans.begin());
  }
  const auto is_below = [](const PageWrite& write, int32_t page) { return write.page < page; };
  for (const Span& span : spans) {
    for (Index entry = 0; entry < DivideUp(span.end(), kPageTokens); ++entry) {
      const int32_t page = page_table[span.first_page + entry];
      const auto write = std::lower_bound(writes.begin(), writes.end(), page, is_below);
      if (write != writes.end() && write->page == page && write->span != &span) return true;
    }
  }
  return false;
}

}  // namespace qwen
