// Lets an XLA program on the CPU call one of ATen's kernels on its own buffers.
#pragma once

namespace xlite {

// The XLA FFI handler. torch_xlite/backends/cpu/library.py writes the calls.
void* library_handler();

// A handler that copies into a box of an array, for torch_xlite/backends/cpu/updates.py.
void* update_handler();

// A handler that leaves its results as it finds them. torch_xlite/backends/cpu/buffers.py says why.
void* nothing_handler();

// Stops XLA's threads from flushing denormal numbers to zero.
void* denormals_handler();

}  // namespace xlite
