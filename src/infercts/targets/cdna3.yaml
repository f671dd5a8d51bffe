# Limits: https://rocm.docs.amd.com/en/latest/reference/gpu-specs.html
format: 1
description: AMD CDNA3 (MI300X, MI325X)
arch: gfx942
warp_size: 64
shared_memory_bytes: 65536
compute_units: 304
fp8: e4m3fnuz
only_on_silicon:
  - the card's conversions to and from e4m3fnuz
  - that the code built for gfx942 is right in waves of 64 lanes
  - ROCm's driver, runtime and graphs
