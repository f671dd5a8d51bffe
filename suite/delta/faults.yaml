# Faults of the gated delta rule and its convolution.
reached_by:
  kernels/delta/conv_kernel.py: [delta/test_convolution.py]
  kernels/delta/tiles_kernel.py: [delta]
  kernels/delta/: [delta/test_rule.py, selftest/kernels/test_builtin_delta.py]
faults:
# In the report the gates sum to 0, which these cannot. The two exponentials still leave the range.
- name: decay-as-a-product-of-two-exponentials
  source: https://github.com/tenstorrent/tt-metal/issues/56550
  file: &prepare kernels/delta/chunk_kernel.py
  edits: {"tl.exp(whole - total)": "tl.exp(whole) * tl.exp(-total)"}
# In the report slot 0 is real. Here the first real slot is 1.
- name: first-real-slot-is-taken-for-padding
  source: https://github.com/weicj/vLLM-2080Ti-Definitive/pull/93
  file: &recur kernels/delta/recurrent_kernel.py
  edits: {"where(source > 0,": "where(source > 1,"}
- name: padding-request-writes-a-state
  source: https://github.com/flashinfer-ai/flashinfer/issues/5042
  file: *recur
  edits: {"where(source > 0,": "where(source >= 0,", "(slot > 0)": "((slot > 0) | (first + n == end - 1))"}
- name: accepted-count-ignored
  source: https://github.com/vllm-project/vllm/pull/40738
  file: *recur
  edits: {"slots + last_kept * stride_slots_token": "slots"}
- name: beta-rounded-to-the-input-type
  source: https://github.com/sgl-project/sglang/pull/40362
  file: &gates kernels/delta/gates_kernel.py
  edits: {"1 / (1 + tl.exp(-b.to(tl.float32)))": "(1 / (1 + tl.exp(-b.to(tl.float32)))).to(b.dtype)"}
- name: prefill-stores-its-state-transposed
  source: https://github.com/gittensor-ai-lab/sparkinfer/pull/615
  file: &scan kernels/delta/scan_kernel.py
  edits:
    "    tl.store(state + offs_state,": |2-
          if KEY_DIM == VALUE_DIM:
              offs_state = offs_value[:, None] + offs_key * stride_state_value
          tl.store(state + offs_state,
- name: short-last-chunk-has-no-total-decay
  source: https://github.com/gittensor-ai-lab/sparkinfer/pull/604
  file: *prepare
  edits: {"3 * TOKENS, tl.exp(total))": "3 * TOKENS, tl.exp(tl.where(mask_token, total, 0.0)))"}
- name: new-request-inherits-a-state
  source: https://github.com/vllm-project/tpu-inference/pull/2431
  file: *scan
  edits: {"resumes & mask_state": "mask_state"}
- name: chunk-offset-in-32-bits
  source: https://github.com/fla-org/flash-linear-attention/pull/1173
  file: *scan
  edits: {"v + token * stride_v_token": "v + token * stride_v_token.to(tl.int32)"}
- name: as-many-value-heads-as-key-heads
  source: https://github.com/ohdearquant/lattice/issues/262
  file: *recur
  edits: {"where(source > 0,": "where((source > 0) & (head < heads // group),"}
- name: convolution-ignores-the-accepted-count
  source: https://github.com/vllm-project/vllm/pull/40738
  file: &convolve kernels/delta/conv_kernel.py
  edits: {"(tl.load(accepted + request * stride_accepted) - 1)": "0"}

- name: softplus-overflows
  file: *gates
  edits: {"(tl.maximum(x, 0.0) + tail)": "tl.log(1 + tl.exp(x))"}
- name: weak-decay-is-lost
  file: *gates
  edits: {"small - 0.5 * small * small": "0.0"}
- name: rate-in-fp16
  file: *gates
  edits: {"tl.exp(a_log)": "tl.exp(a_log).to(tl.float16)"}
- name: epsilon-outside-the-root
  file: *gates
  edits: {"tl.rsqrt(tl.sum(x * x, AXIS) + 1e-6)": "1 / (tl.sqrt(tl.sum(x * x, AXIS)) + 1e-6)"}
- name: key-heads-taken-in-turn
  file: *recur
  edits: {"k + head // group *": "k + head % (heads // group) *"}
- name: state-is-read-before-it-decays
  file: *recur
  edits: {"decay * k_factor * by_key": "k_factor * by_key"}
- name: verify-rounds-its-state-between-tokens
  file: *recur
  edits: {"_advance(rows, inputs, *gates)": "_advance(rows.to(tl.bfloat16).to(tl.float32) if n else rows, inputs, *gates)"}
- name: accepted-count-cut-to-the-new-tokens
  file: *recur
  edits: {"slots + last_kept *": "slots + tl.maximum(tl.minimum(last_kept, end - start - 1), 0) *"}
- name: inverse-as-a-series-of-squares
  file: *prepare
  edits:
    "    return inverse\n": |2
          power = -lower
          inverse = power + (i == j)
          for _ in tl.static_range(5):
              power = tl.dot(power, power)
              inverse += tl.dot(inverse, power)
          return inverse
- name: inverse-lacks-its-last-block
  file: *prepare
  edits: {"TOKENS.bit_length() - 1": "TOKENS.bit_length() - 2"}
- name: causal-mask-multiplies-an-overflow
  file: *prepare
  edits: {"tl.where(i >= j, tl.exp(total[:, None] - total[None, :]), 0.0)": "(i >= j) * tl.exp(total[:, None] - total[None, :])"}
- name: gates-summed-in-bf16
  file: *prepare
  edits: {"tl.cumsum(gate, 0)": "tl.cumsum(gate.to(tl.bfloat16).to(tl.float32), 0)"}
- name: beta-of-the-earlier-token
  file: *prepare
  edits: {"(strength * k_factor)[:, None]": "strength[None, :] * k_factor[:, None]"}
- name: state-rounded-between-chunks
  file: *scan
  edits: {"rows * decay": "rows.to(tl.bfloat16).to(tl.float32) * decay"}
- name: idle-request-ends-the-search
  file: kernels/delta/tiles_kernel.py
  edits: {"(mask & (first_tile": "(mask & ((start > 0) | (offs_request == 0)) & (first_tile"}
- name: short-prefill-keeps-a-stale-history
  file: *convolve
  edits: {"(column < kept) & mask_channel": "(column < kept) & mask_channel & (resumes | (count - kept + column >= 0))"}
- name: verify-keeps-only-the-last-taps
  file: *convolve
  edits: {"kept = TAPS - 2 + count": "kept = TAPS - 1 + 0 * count"}
- name: convolution-rounds-before-silu
  file: *convolve
  edits: {"        total = total / (1": "        total = total.to(out.dtype.element_ty).to(tl.float32)\n        total = total / (1"}
- name: convolution-of-padding-writes-slot-0
  file: *convolve
  edits: {"slot <= 0": "slot < 0"}

- name: recurrence-does-not-wait
  file: *recur
  edits: {"    follow_previous_kernel(HOPPER)\n": ""}
  on_gpu: late-writer

# Each needs two or three ordinary properties to meet.
- name: 16-bit-state-in-a-large-verify-batch-starts-from-its-first-slot
  file: &plain backends/plain/delta.py
  edits: {"source = slots[accepted - 1]": "source = slots[0 if len(batch.slots) > 64 and state.element_size() == 2 else accepted - 1]"}
- name: long-prefill-in-groups-of-3-drops-its-state
  file: *plain
  edits: {"if not has_state:\n            s.zero_()": "if not has_state or (group == 3 and len(rows) > 128):\n            s.zero_()"}
- name: channels-last-state-of-a-short-filter-in-a-large-batch-is-not-shifted
  file: *plain
  edits: {"        state[slot, :, : len(kept)] =": "        if not (state.stride(1) == 1 and taps == 3 and len(batch.slots) > 16):\n            state[slot, :, : len(kept)] ="}
