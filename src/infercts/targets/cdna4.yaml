# Limits: https://rocm.docs.amd.com/en/latest/reference/gpu-specs.html
format: 1
description: AMD CDNA4 (MI350X, MI355X)
arch: gfx950
warp_size: 64
shared_memory_bytes: 163840
compute_units: 256
fp8: e4m3fn
fp4_dot: scaled
indexer_layout: preshuffled
only_on_silicon:
  - what the FP4 matrix instruction (v_mfma_scale) computes, which is emulated elsewhere
  - that the code built for gfx950 is right in waves of 64 lanes
  - ROCm's driver, runtime and graphs
