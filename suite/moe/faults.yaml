# Faults of routing and of experts.
reached_by:
  kernels/moe/route: [moe/test_routing.py]
  kernels/moe/: [moe/test_experts.py, moe/test_sizes.py]
faults:
- name: routing-weights-keep-the-bias
  source: https://github.com/ROCm/aiter/pull/4247
  file: kernels/moe/route_kernel.py
  edits: {"tl.where(is_best, s, 0)": "tl.where(is_best, s + offset, 0)"}
