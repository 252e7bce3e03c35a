// Include this before Highway.
#pragma once

// Lanes cannot hold sizeless vectors. The kernels wait for memory, so NEON is enough.
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
