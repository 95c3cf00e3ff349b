// A generator is a Philox seed and an offset, both on the host.
#pragma once

#include <ATen/core/Generator.h>

namespace xlite {

const at::Generator& default_generator(c10::DeviceIndex index);
at::Generator new_generator(c10::DeviceIndex index);

// Raises unless the generator belongs to the device.
void check_generator(const at::Generator& generator, c10::Device device);

// Takes `count` positions of the stream, rounded up to whole Philox blocks.
// Returns the seed and the offset of the first.
std::pair<uint64_t, uint64_t> reserve(const at::Generator& generator, uint64_t count);

}  // namespace xlite
