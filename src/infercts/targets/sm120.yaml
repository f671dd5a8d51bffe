# Shared memory as in vllm-project/vllm pull 54013. The units are the RTX PRO 6000's, second-hand.
format: 1
description: NVIDIA SM12.0 (RTX 5090, RTX PRO 6000)
arch: sm_120
warp_size: 32
shared_memory_bytes: 101376
compute_units: 188
fp8: e4m3fn
fp4_dot: scaled
only_on_silicon:
  - what the FP4 matrix instruction (block_scale mma) computes, which is emulated elsewhere
  - that the code built for sm_120 loads and is right
