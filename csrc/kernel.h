// The one kernel that serves every op. It knows none of them: Python has a call run at once, or
// else makes a plan for its key, and the kernel follows that.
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
