// Clears the tallies for `radix_select.cu`, where no other kernel comes before it.
#include "team.cuh"

KERNEL(clear, 1) { clear_tallies(params); }
