// The one kernel that serves every op. It knows none of them: Python makes a plan for each new
// key, and the kernel follows it.
#pragma once

#include <string>
#include <vector>

namespace xlite {

// Sends these ATen ops ("aten::add.Tensor") to the kernel, in place of their composite kernels.
void claim(const std::vector<std::string>& ops);

}  // namespace xlite
