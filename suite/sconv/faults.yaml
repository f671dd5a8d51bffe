# Faults of the short convolution and its metadata.
reached_by:
  kernels/sconv/: [sconv]
faults:
- name: token-offset-in-32-bits
  source: https://github.com/sgl-project/sglang/pull/33665
  file: &convolve kernels/sconv/conv_kernel.py
  edits: {"tl.load(x + row * stride_x_token": "tl.load(x + row.to(tl.int32) * stride_x_token"}
- name: new-request-inherits-a-history
  source: https://github.com/sgl-project/sglang/pull/24717
  file: *convolve
  edits: {"in_state = is_real & (earlier >= 0) & ~in_step": "in_state = is_real & ~in_step\n            earlier = tl.where(earlier < 0, earlier + PAGE, earlier)"}
- name: padding-slot-overwrites-the-state
  source: https://github.com/vllm-project/vllm/issues/43810
  file: *convolve
  edits:
    "    offs_slot = slot //": "    slot = tl.maximum(slot, 0)\n    offs_slot = slot //"
    "own, mask=is_real &": "own, mask=mask_token &"
- name: padding-output-left-unwritten
  source: https://github.com/sgl-project/sglang/pull/30974
  file: *convolve
  edits: {"        mask=mask_token & mask_channel,\n": "        mask=is_real & mask_channel,\n"}

- name: rounded-before-the-residual
  file: *convolve
  edits: {"total += own\n": "total = total.to(own.dtype).to(tl.float32) + own\n"}
- name: products-in-the-operand-type
  file: *convolve
  edits: {"values[tap].to(tl.float32) * factors[tap]": "(values[tap] * factors[tap]).to(tl.float32)"}
- name: silu-overflows
  file: *convolve
  edits: {"total / (1 + tl.exp(-total))": "total * tl.exp(total) / (1 + tl.exp(total))"}
- name: tap-taken-from-the-request-before
  file: *convolve
  edits: {">= first_row": ">= tl.maximum(first_row - 1, 0)"}
- name: only-slot-minus-1-is-padding
  file: *convolve
  edits: {"is_real = slot >= 0": "is_real = slot != -1"}
- name: stream-offset-ignored
  file: *convolve
  edits: {"(first_column + offs_channel % WIDTH)": "(offs_channel % WIDTH)"}
- name: metadata-padding-left-stale
  file: &metadata kernels/sconv/metadata_kernel.py
  edits: {"offs_token < padded": "offs_token < actual"}
- name: token-given-to-an-empty-request
  file: *metadata
  edits: {"(ahead_start <= offs_token)": "(ahead_start <= offs_token) & (ahead_start > start)"}
- name: search-ends-at-256-requests
  file: *metadata
  edits: {"leap = first_leap": "leap = tl.minimum(first_leap, 128)"}
