# Shared memory as in vllm-project/vllm pull 54013, units as in its pull 54110.
format: 1
description: NVIDIA SM12.1 (GB10, DGX Spark)
arch: sm_121
warp_size: 32
shared_memory_bytes: 101376
compute_units: 48
fp8: e4m3fn
fp4_dot: unpacked  # it has FP4 matrix units, but Triton 3.6 does not use them
only_on_silicon:
  - that the code built for sm_121 loads and is right
