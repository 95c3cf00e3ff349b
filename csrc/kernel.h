// The one kernel that serves every op. It knows none of them: Python makes a plan for each new
// key, and the kernel follows it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace xlite {

// Sends these ATen ops ("aten::add.Tensor") to the kernel, in place of their composite kernels.
void claim(const std::vector<std::string>& ops);

// The user's thread on whose behalf this one runs, as a number that no later thread gets.
uint64_t caller();

}  // namespace xlite
