# Faults of the gated delta rule and its convolution.
reached_by:
  kernels/delta/conv_kernel.py: [delta/test_convolution.py]
  kernels/delta/tiles_kernel.py: [delta]
  kernels/delta/: [delta/test_rule.py]
faults:
- name: slot-1-is-taken-for-padding
  source: https://github.com/weicj/vLLM-2080Ti-Definitive/pull/93
  file: &recur kernels/delta/recurrent_kernel.py
  edits: {"(source > 0)": "(source > 1)"}
