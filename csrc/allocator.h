// Storages name slots in place of memory.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Allocator.h>
#include <c10/core/Storage.h>

#include <optional>
#include <vector>

namespace xlite {

// Never reused within a process.
using SlotId = int64_t;

// Its value is either the tape's, in Python, or in host memory here, or it was never written.
struct Slot {
  SlotId id;
  size_t nbytes;
  c10::DeviceIndex device;
  // The GIL guards these.
  c10::Storage host = {};
  at::Tensor made = {};  // Over `host`, for its readers. A write drops it.
  bool on_tape = false;
  int pins = 0;  // While there are any, it stays on the tape.
};

c10::Allocator* allocator();

Slot& slot_of(const c10::Storage& storage);

struct Slice {
  c10::Storage whole;
  size_t start;  // In bytes.
};

// Where the storage lies, if Python's `storage[a:b]` made it from one of ours.
std::optional<Slice> slice_of(const c10::Storage& storage);

// The slots on a device's tape whose storages were freed since the last call.
std::vector<SlotId> drain_dead_slots(c10::DeviceIndex device);

// Their size.
size_t dead_bytes(c10::DeviceIndex device);

}  // namespace xlite
