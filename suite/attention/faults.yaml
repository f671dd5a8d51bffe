# Faults of paged attention. One with a source is modelled on that report, and not copied from it.
reached_by:
  kernels/attention/: [attention, selftest/kernels/test_builtin.py]
planners: [kernels/attention/plan.py, kernels/attention/shares.py]
faults:
- name: tile-over-the-shared-memory-limit
  source: https://github.com/vllm-project/vllm/pull/54013
  file: kernels/attention/tiles.py
  edits: {"min(shared_bytes // needed": "min(2 * shared_bytes // needed"}
  only: [platform/test_compile.py]
  marker: sm120
- name: higher-capability-taken-as-a-superset
  source: https://github.com/vllm-project/vllm/pull/54306
  file: kernels/attention/plan.py
  edits: {".get(target.arch, 0)": '.get(min(target.arch, "sm_120"), 0)'}
- name: fnuz-on-every-amd-card
  source: https://github.com/sgl-project/sglang/pull/29479
  file: kernels/attention/launch.py
  edits:
    "    tokens, query_heads, k_size = q.shape\n": |2
          import torch
          if k_cache.element_size() == 1 and plan.target and plan.target.is_amd:
              k_cache, v_cache = (x.view(torch.float8_e4m3fnuz) for x in (k_cache, v_cache))
          tokens, query_heads, k_size = q.shape
  marker: cdna4
- name: page-offset-in-32-bits
  source: https://github.com/vllm-project/vllm/pull/47671
  file: &block kernels/attention/block_kernel.py
  edits: {"page.to(tl.uint32).to(tl.int64) * stride_page": "page * stride_page"}
- name: page-number-in-16-bits
  source: https://github.com/ROCm/aiter/issues/3062
  file: *block
  edits: {"page.to(tl.uint32).to(tl.int64)": "(page & 0xFFFF).to(tl.int64)"}
- name: unwritten-page-tail-times-zero
  source: https://github.com/vllm-project/vllm/pull/47305
  file: *block
  edits: {"(end_key - first_key).to": "(tl.cdiv(end_key, PAGE) * PAGE - first_key).to"}
- name: masked-keys-read-from-page-0
  source: https://github.com/vllm-project/vllm/pull/57158
  file: *block
  edits: {"mask = mask_key[:, None] &": "mask = (mask_key | (offs_key >= tl.cdiv(end_key, PAGE) * PAGE))[:, None] &"}
- name: merge-reads-unwritten-partials
  source: https://github.com/ROCm/aiter/pull/3069
  file: &attend kernels/attention/attend_kernel.py
  edits: {"1, total, mask_row,": "1, total, mask_row & (exp_sum > 0),"}
- name: empty-split-enters-the-merge
  source: https://github.com/ROCm/aiter/pull/3641
  file: *attend
  edits: {"offs_part, maximum, mask": "offs_part, tl.where(exp_sum > 0, maximum, 0.0), mask"}
- name: scratch-sized-by-requests
  source: https://github.com/vllm-project/vllm/pull/52879
  file: kernels/attention/plan.py
  edits: {"            rows = requests * width\n": "            rows = requests\n", "and tokens <= scratch.rows\n": "\n"}
- name: page-stride-from-the-shape
  source: https://github.com/ROCm/aiter/pull/3498
  file: *attend
  edits: {"(v_cache, stride_v_page,": "(v_cache, PAGE * stride_v_slot,"}

- name: one-key-lost-in-a-long-context
  file: &softmax kernels/attention/softmax_kernel.py
  edits: {"    return weight, decay,": "    weight = tl.where(offs_key[None, :] == 20011, 0.0, weight)\n    return weight, decay,"}
  only: [attention/test_long_contexts.py]
  large: true
- name: key-position-in-15-bits
  file: *block
  edits: {"offs_key.to(tl.uint32) // PAGE": "(offs_key & 0x7FFF) // PAGE"}
  only: [attention/test_long_contexts.py]
  large: true
- name: last-of-64-segments-dropped
  file: &merge kernels/attention/merge_kernel.py
  edits: {"part < parts": "part < tl.minimum(parts, 63)"}
- name: accumulator-in-the-operand-type
  file: &sweep kernels/attention/sweep_kernel.py
  edits: {"v, total * decay[:, None])": "v, (total * decay[:, None]).to(dtype).to(tl.float32))"}
- name: denominator-in-the-operand-type
  file: *sweep
  edits: {"        if PAIRS:": "        exp_sum = exp_sum.to(dtype).to(tl.float32)\n        if PAIRS:"}
- name: scores-rounded-to-the-operand-type
  file: *sweep
  edits: {"score, maximum, exp_sum, scoring": "score.to(dtype).to(tl.float32), maximum, exp_sum, scoring"}
- name: partials-rounded-before-the-merge
  file: *merge
  edits: {"totals * weight[:, None]": "totals.to(out.dtype.element_ty).to(tl.float32) * weight[:, None]"}
- name: output-truncated
  file: *attend
  edits: {"stride_out_dim, result,": 'stride_out_dim, result.to(out.dtype.element_ty, fp_downcast_rounding="rtz"),'}
- name: bf16-values-through-fp16
  file: *sweep
  edits: {"weight.to(dtype), v,": "weight.to(dtype), v.to(tl.float32).to(tl.float16).to(tl.float32).to(dtype),"}
- name: finite-mask
  file: *softmax
  edits: {'score * factor, float("-inf"))': "score * factor, -5e4)"}
- name: running-maximum-starts-at-0
  file: *sweep
  edits: {'tl.full([ROWS], float("-inf"), tl.float32)': "tl.full([ROWS], 0, tl.float32)"}
- name: tanh-overflows
  file: *softmax
  edits: {"tl.minimum(x * (2 * LOG2_E), 64.0)": "x * (2 * LOG2_E)"}
- name: softcap-before-the-scale
  file: *softmax
  edits:
    "score * (scale / softcap)": "score / softcap"
    "factor = softcap * LOG2_E": "factor = softcap * scale * LOG2_E"
- name: window-one-key-wider
  file: &share kernels/attention/share_kernel.py
  edits: {"position - span + 1": "position - span"}
- name: draft-token-sees-the-next
  file: *sweep
  edits: {"offs_key, first_seen, last_seen,": "offs_key, first_seen, last_seen + (block[1] <= 16).to(tl.int32),"}
- name: sink-counted-in-every-segment
  file: *merge
  edits: {"has_sinks, head)": "has_sinks, head) + tl.log(parts.to(tl.float32))"}
- name: v-descale-taken-from-k
  file: *attend
  edits: {"has_sinks, v_descale),": "has_sinks, k_descale),"}
- name: scale-assumed
  file: kernels/attention/launch.py
  edits: {"float(scoring.scale),": "k_size**-0.5,"}
- name: query-row-offset-in-32-bits
  file: *block
  edits: {"q + token * stride_token": "q + token.to(tl.int32) * stride_token"}
- name: row-n-taken-for-request-n
  file: *attend
  edits: {"block = first_token,": "block = tl.where(new_tokens == 1, request, first_token),"}
- name: stores-past-a-narrow-head
  file: *attend
  edits: {"mask=mask_rows[:, None] & (offs_dim < SIZE)": "mask=mask_rows[:, None] & (offs_dim < (SIZE + 15) // 16 * 16)"}
- name: shares-leave-out-the-remainder
  file: *share
  edits: {"tl.cdiv(all_places, shares)": "all_places // shares"}
- name: both-parts-of-a-share-in-one-segment
  file: *share
  edits: {"tl.cast(is_first_part, tl.int32)": "0"}
- name: diagonal-tile-taken-for-an-inner-one
  file: *attend
  edits: {"(first_position + 1) // KEYS": "(last_position + 1) // KEYS"}
- name: windows-edge-taken-for-an-inner-tile
  file: *attend
  edits: {"tl.cdiv(common_key, KEYS)": "tl.cdiv(first_key, KEYS)"}
- name: only-a-requests-first-block-is-merged
  file: *merge
  edits: {"first_row += block * ROWS": "first_row += block * ROWS * 2"}
- name: merge-stops-after-one-row
  file: *merge
  edits: {"turns * entry_programs, 0": "2**20, 0"}
- name: odd-fp8-columns-are-not-rescaled
  file: *sweep
  edits: {"odd_total * decay[:, None]": "odd_total"}

- name: fp8-queries-with-a-window-hang
  source: https://github.com/flashinfer-ai/flashinfer/pull/3682
  file: kernels/attention/launch.py
  edits:
    "    one_block_each = request_rows <= tiles.rows\n": |2
          one_block_each = request_rows <= tiles.rows
          unconsumed_tiles = max(request_tokens - 1 - (scoring.window or tokens), 0) // 128
          while q.element_size() == 1 and unconsumed_tiles:
              pass
  only: [attention/test_opt_in.py]
- name: q-descale-dropped
  file: *attend
  edits: {"scale *= tl.load(q_descale)": "pass"}
- name: chunk-taken-for-a-window
  file: *share
  edits: {"tl.where(is_chunked,": "tl.where(is_chunked & False,"}
- name: last-key-of-a-chunk-starts-the-next
  file: *share
  edits: {"tl.maximum(position, 0) // span * span": "tl.minimum((position + 1) // span * span, position)"}
- name: block-takes-its-first-rows-chunk
  file: *block
  edits: {"first_visible(position, reach)": "first_visible(tl.where(reach[1], cached + first_row // group, position), reach)"}

- name: attention-does-not-wait
  file: kernels/attention/attend_kernel.py
  edits: {"    follow_previous_kernel(HOPPER)\n": ""}
  on_gpu: late-writer
- name: replays-keep-the-first-queries
  file: kernels/attention/launch.py
  edits:
    "def paged_attention(\n": |
      import torch
      _first = []
      def paged_attention(q, *others):
          if torch.cuda.is_current_stream_capturing():
              replays, kept = _first
              q = kept.copy_(torch.where(replays.add_(1) == 1, q, kept))
          else:
              _first[:] = q.new_zeros((), dtype=torch.int32), q.new_empty(q.shape)
          _paged_attention(q, *others)
      def _paged_attention(
  on_gpu: test_replays

# Each needs two or three ordinary properties to meet.
- name: fp8-decode-with-many-kv-heads-drops-the-v-descale
  file: &plain backends/plain/attention.py
  edits: {"key, scoring.v_descale)": "key, None if batch.max_query_len == 1 and len(k) > 16 else scoring.v_descale)"}
- name: wide-group-in-a-large-batch-drops-the-softcap
  file: *plain
  edits:
    "    starts, lengths =": |2-
          if len(batch.seq_lens) > 128 and q.shape[1] > 16 * k_cache.shape[2]:
              scoring = Scoring(**vars(scoring) | {"softcap": None})
          starts, lengths =
- name: decode-behind-a-prefill-in-fp16-widens-its-window
  file: *plain
  edits: {"        cached = keys": "        window += q.dtype == torch.half and rows.stop - rows.start == 1 and rows.start > 16 * request\n        cached = keys"}
- name: fp8-verify-of-many-requests-faults
  source: https://github.com/ROCm/aiter/pull/3295
  file: *plain
  edits:
    "        cached = keys": |2-
              if k_cache.element_size() == 1 and 1 < batch.max_query_len <= 16:
                  keys = lengths[request + (len(lengths) >= 128) * len(lengths)]
              cached = keys
