// The current device of each thread.
#pragma once

#include <c10/core/Device.h>

namespace xlite {

constexpr c10::DeviceType kXlite = c10::DeviceType::PrivateUse1;
constexpr c10::DeviceIndex kMaxDevices = 64;

c10::DeviceIndex current_device();

// The index that a device stands for: the current one if it has none. Raises if there is no such.
c10::DeviceIndex resolve(c10::DeviceIndex index);

}  // namespace xlite
