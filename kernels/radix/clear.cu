// Clears the counters in the workspace, where no other kernel can do that on the side.
#include "common/team.cuh"

KERNEL(clear, 1) { clear_counters(params); }
