// How the spans of one step meet in the cache.
#pragma once

#include "core/spans.h"

namespace qwen {

// Whether a span writes to a page that another span uses. Refuses a step that writes one place twice.
// Each span's pages must lie within the table.
bool WritesSharedPage(const Spans& spans, const int32_t* page_table);

}  // namespace qwen
