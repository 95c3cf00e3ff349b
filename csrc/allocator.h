// Storages name slots in place of memory. A slot's value lives in Python, as an XLA array.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Storage.h>

#include <optional>
#include <vector>

namespace xlite {

// Never reused within a process.
using SlotId = int64_t;

c10::Allocator* allocator();

SlotId slot_of(const c10::Storage& storage);

struct Slice {
  c10::Storage whole;
  size_t start;  // In bytes.
};

// Where the storage lies, if Python's `storage[a:b]` made it from one of ours.
std::optional<Slice> slice_of(const c10::Storage& storage);

// The slots of a device whose storages were freed since the last call.
std::vector<SlotId> drain_dead_slots(c10::DeviceIndex device);

}  // namespace xlite
