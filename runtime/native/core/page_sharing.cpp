#include "core/page_sharing.h"

#include <algorithm>
#include <bitset>
#include <tuple>
#include <vector>

namespace qwen {
namespace {

constexpr size_t kFilterSize = 4096;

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
  if (spans.size() == 1) return false;
  std::bitset<kFilterSize> maybe_written;  // spares most pages the search
  for (const PageWrite& write : writes) maybe_written[write.page % kFilterSize] = true;
  const auto is_below = [](const PageWrite& write, int32_t page) { return write.page < page; };
  for (const Span& span : spans) {
    for (Index entry = 0; entry < DivideUp(span.end(), kPageTokens); ++entry) {
      const int32_t page = page_table[span.first_page + entry];
      if (!maybe_written[page % kFilterSize]) continue;
      const auto write = std::lower_bound(writes.begin(), writes.end(), page, is_below);
      if (write != writes.end() && write->page == page && write->span != &span) return true;
    }
  }
  return false;
}

}  // namespace qwen
