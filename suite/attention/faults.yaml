# Faults of paged attention. One with a source is modelled on that report, and not copied from it.
reached_by:
  kernels/attention/: [attention, selftest/kernels/test_builtin.py]
planners: [kernels/attention/plan.py, kernels/attention/shares.py]
faults:
- name: tile-over-the-shared-memory-limit
  source: https://github.com/vllm-project/vllm/pull/54013
  file: kernels/attention/tiles.py
  edits: {"shared_bytes // needed": "2 * shared_bytes // needed"}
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
  file: &attend kernels/attention/attend_kernel.py
  edits: {"page = page.to(tl.int64)": "pass"}
- name: page-number-in-16-bits
  source: https://github.com/ROCm/aiter/issues/3062
  file: *attend
  edits: {"page = page.to(tl.int64)": "page = (page & 0xFFFF).to(tl.int64)"}
- name: unwritten-page-tail-times-zero
  source: https://github.com/vllm-project/vllm/pull/47305
  file: *attend
  edits:
    "_load_columns(v_rows, mask_key,": "_load_columns(v_rows, mask_key | (offs_key // PAGE == (end_key - 1) // PAGE),"
    "stride_table_page, mask=mask_key,": "stride_table_page, mask=offs_key // PAGE <= (end_key - 1) // PAGE,"
- name: masked-keys-read-from-page-0
  source: https://github.com/vllm-project/vllm/pull/57158
  file: *attend
  edits: {"_load_columns(v_rows, mask_key,": "_load_columns(v_rows, offs_key >= 0,"}
- name: merge-reads-unwritten-partials
  source: https://github.com/ROCm/aiter/pull/3069
  file: *attend
  edits: {"_store_rows(part_rows, 1, total, mask_row,": "_store_rows(part_rows, 1, total, mask_row & (first_tile < end_tile),"}
- name: empty-split-enters-the-merge
  source: https://github.com/ROCm/aiter/pull/3641
  file: *attend
  edits: {"offs_part, maximum, mask": "offs_part, tl.where(first_tile < end_tile, maximum, 0.0), mask"}
- name: scratch-sized-by-requests
  source: https://github.com/vllm-project/vllm/pull/52879
  file: kernels/attention/plan.py
  edits: {"            rows = requests * width\n": "            rows = requests\n", "and tokens <= scratch.rows\n": "\n"}
- name: page-stride-from-the-shape
  source: https://github.com/ROCm/aiter/pull/3498
  file: *attend
  edits: {"page * stride_v_page": "page * PAGE * stride_v_slot"}

- name: one-key-lost-in-a-long-context
  file: *attend
  edits: {"score = tl.where(visible, score,": "score = tl.where(visible & (offs_key != 20011)[None, :], score,"}
  only: [attention/test_long_contexts.py]
  large: true
- name: key-position-in-15-bits
  file: *attend
  edits: {"pages + offs_key // PAGE": "pages + (offs_key & 0x7FFF) // PAGE"}
  only: [attention/test_long_contexts.py]
  large: true
- name: last-of-64-segments-dropped
  file: &merge kernels/attention/merge_kernel.py
  edits: {"part < parts": "part < tl.minimum(parts, 63)"}
- name: accumulator-in-the-operand-type
  file: *attend
  edits: {"total * decay[:, None])": "(total * decay[:, None]).to(q_main.dtype).to(tl.float32))"}
- name: denominator-in-the-operand-type
  file: *attend
  edits: {"exp_sum * decay + tl.sum(weight, 1)": "(exp_sum * decay + tl.sum(weight, 1)).to(q_main.dtype).to(tl.float32)"}
- name: scores-rounded-to-the-operand-type
  file: *attend
  edits: {"score *= scale * LOG2_E": "score = score.to(q_main.dtype).to(tl.float32) * (scale * LOG2_E)"}
- name: partials-rounded-before-the-merge
  file: *merge
  edits: {"totals * weight[:, None]": "totals.to(out.dtype.element_ty).to(tl.float32) * weight[:, None]"}
- name: output-truncated
  file: *attend
  edits: {"_store_rows(out_rows, stride_out_dim, result,": "_store_rows(out_rows, stride_out_dim, result.to(out.dtype.element_ty, fp_downcast_rounding=\"rtz\"),"}
- name: bf16-values-through-fp16
  file: *attend
  edits: {"v.to(q_main.dtype), total": "v.to(tl.float32).to(tl.float16).to(tl.float32).to(q_main.dtype), total"}
- name: finite-mask
  file: *attend
  edits: {'tl.where(visible, score, float("-inf"))': "tl.where(visible, score, -5e4)"}
- name: running-maximum-starts-at-0
  file: *attend
  edits: {'maximum = tl.full([ROWS], float("-inf"), tl.float32)': "maximum = tl.full([ROWS], 0, tl.float32)"}
- name: tanh-overflows
  file: *attend
  edits: {"tl.minimum(x * (2 * LOG2_E), 64.0)": "x * (2 * LOG2_E)"}
- name: softcap-before-the-scale
  file: *attend
  edits: {"_tanh(score * (scale / softcap)) * (softcap * LOG2_E)": "_tanh(score / softcap) * (softcap * scale * LOG2_E)"}
- name: window-one-key-wider
  file: *attend
  edits:
    "> position[:, None] - window": ">= position[:, None] - window"
    "cached + first_row // GROUP, end_key": "cached + first_row // GROUP - 1, end_key"
- name: draft-token-sees-the-next
  file: *attend
  edits: {"offs_key[None, :] <= position[:, None]": "offs_key[None, :] <= position[:, None] + (new_tokens <= 16).to(tl.int32)"}
- name: sink-counted-in-every-segment
  file: *merge
  edits: {"tl.load(sinks + head * stride_sinks)": "tl.load(sinks + head * stride_sinks) + tl.log(parts.to(tl.float32))"}
- name: v-descale-taken-from-k
  file: *attend
  edits: {"total *= tl.load(v_descale)": "total *= tl.load(k_descale)"}
- name: scale-assumed
  file: kernels/attention/launch.py
  edits: {"float(scoring.scale),": "k_size**-0.5,"}
- name: query-row-offset-in-32-bits
  file: *attend
  edits: {"q + token * stride_q_token": "q + token.to(tl.int32) * stride_q_token"}
- name: row-n-taken-for-request-n
  file: *attend
  edits: {"token = (first_token + offs_row": "token = (tl.where(new_tokens == 1, request, first_token) + offs_row"}
- name: stores-past-a-narrow-head
  file: *attend
  edits: {"mask=mask_rows[:, None] & (offs_dim < SIZE)": "mask=mask_rows[:, None] & (offs_dim < (SIZE + 15) // 16 * 16)"}
- name: shares-leave-out-the-remainder
  file: *attend
  edits: {"share = tl.cdiv(all_tiles, parts)": "share = tl.maximum(all_tiles // parts, 1)"}
- name: both-parts-of-a-share-in-one-segment
  file: kernels/attention/share_kernel.py
  edits: {"is_first_part.to(tl.int32)": "0 * is_first_part.to(tl.int32)"}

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
