// Pinned memory: plain host memory that remembers its addresses, so that is_pinned() holds.
#pragma once

#include <c10/core/Allocator.h>

namespace xlite {

c10::Allocator* pinned_allocator();

bool is_pinned(const void* data);

}  // namespace xlite
