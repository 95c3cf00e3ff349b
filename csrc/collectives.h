// torch.distributed on xlite tensors: each collective runs on host copies, through the group's CPU
// backend. This is C++ because PyTorch keeps a Work after its Python half would have been freed.
#pragma once

namespace xlite {

// Copies back the results of the collectives that have finished, whether or not anyone waited.
// The caller must not hold the GIL.
void land_finished_collectives();

}  // namespace xlite
