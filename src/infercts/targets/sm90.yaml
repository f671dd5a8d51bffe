# Limits as an H100 SXM reports them.
format: 1
description: NVIDIA Hopper (H100, H200)
arch: sm_90
warp_size: 32
shared_memory_bytes: 232448
compute_units: 132
fp8: e4m3fn
