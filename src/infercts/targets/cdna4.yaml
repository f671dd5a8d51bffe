# Limits: https://rocm.docs.amd.com/en/latest/reference/gpu-specs.html
format: 1
description: AMD CDNA4 (MI350X, MI355X)
arch: gfx950
warp_size: 64
shared_memory_bytes: 163840
compute_units: 256
fp8: e4m3fn
