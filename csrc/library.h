// Lets an XLA program on the CPU call one of ATen's kernels on its own buffers.
#pragma once

namespace xlite {

// The XLA FFI handler. torch_xlite/lowering/library.py writes the calls.
void* library_handler();

}  // namespace xlite
