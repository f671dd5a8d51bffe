# Faults of quantisation, the logits, top-k, the layers and their planner.
reached_by:
  kernels/indexer/quantize: &writers [indexer/test_quantize.py, indexer/test_q_quantize.py, indexer/test_k_store.py, indexer/test_fp8.py]
  kernels/indexer/pieces: *writers
  kernels/matmul/formats: *writers
  kernels/indexer/page: [indexer/test_k_store.py, indexer/test_logits.py, indexer/test_fp8.py]
  kernels/indexer/topk: [indexer/test_topk.py, indexer/test_layers.py, selftest/kernels/test_builtin_indexer.py]
  kernels/indexer/threshold: [indexer/test_topk.py]
  kernels/indexer/logits: [indexer/test_logits.py, indexer/test_layers.py, indexer/test_fp8.py]
  kernels/indexer/candidates: [indexer/test_layers.py]
  kernels/indexer/: [indexer/test_planning.py, indexer/test_logits.py, indexer/test_layers.py]
planners: [kernels/indexer/plan.py, kernels/indexer/chunks.py, kernels/indexer/schedule.py]
other_paths: [{fp4_dot: unpacked, indexer_layout: preshuffled}]
faults:
- name: top-k-gives-up-on-very-long-rows
  source: https://github.com/vllm-project/vllm/pull/54110
  file: &topk kernels/indexer/topk_kernel.py
  edits: {"    runs, step = ": "    length = tl.minimum(length, 393216)\n    runs, step = "}
  only: [indexer/test_topk.py::test_very_long_row_beside_short_ones]
  large: true
- name: pages-laid-out-for-32-lanes
  source: https://github.com/vllm-project/vllm/pull/12789
  file: &page kernels/indexer/page_kernel.py
  edits: {"LANES: tl.constexpr = 64 // TILE": "LANES: tl.constexpr = 32 // TILE"}
- name: key-page-offset-in-32-bits
  source: https://github.com/ROCm/aiter/pull/4427
  file: &logits kernels/indexer/logits_kernel.py
  edits: {"page.to(tl.int64) * cache_page": "page * cache_page"}
- name: negative-length-read-as-unsigned
  source: https://github.com/vllm-project/vllm/issues/51593
  file: *topk
  edits: {"row < rows, other=0), score_bits)": "row < rows, other=0) & 0xFFFFF, score_bits)"}
- name: padding-slot-overwrites-a-key
  source: https://github.com/vllm-project/vllm/issues/43810
  file: &quantize kernels/indexer/quantize_kernel.py
  edits: {"tl.load(slots)": "tl.maximum(tl.load(slots), 0)"}
- name: shuffle-undone-as-for-heads-of-128
  source: https://github.com/deepseek-ai/DeepGEMM/pull/434
  file: *page
  edits: {"entry // TILE * (TILE * SIZE // 2)": "entry // TILE * (TILE * 64)"}
- name: close-scores-share-a-bin
  source: https://github.com/vllm-project/vllm/issues/51782
  file: &threshold kernels/indexer/threshold_kernel.py
  edits: {"(_gap(bracket) > 1)": "(_gap(bracket) > 128)"}
- name: excess-ties-become-padding
  source: https://github.com/sgl-project/sglang/pull/30645
  file: *threshold
  edits: {"tl.minimum(from_low, most)": "tl.minimum(tl.minimum(from_low, from_high + 1024), most)"}
- name: nan-leaves-places-unwritten
  source: https://github.com/vllm-project/vllm/pull/49714
  file: *topk
  edits:
    'tl.where(valid, tl.maximum(score, -float("inf")),': "tl.where(valid, score,"
    "(spare >= count) &": "(spare >= length) &"
  only: [indexer/test_topk.py]
- name: fp4-ties-away-from-zero
  source: https://github.com/ROCm/aiter/issues/974
  file: &formats kernels/matmul/formats_kernel.py
  edits: {"code = tl.abs(x),": "code = tl.abs(x) * 1.0000002,"}
- name: scale-not-rounded-up
  source: https://github.com/ROCm/aiter/pull/3451
  file: *formats
  edits: {"- limit + 0x7FFFFF": "- limit + 0x400000"}

- name: scale-rounds-up-at-exactly-6
  file: *formats
  edits: {"0x7FFFFF": "0x800000"}
- name: least-scale-too-large
  file: *formats
  edits: {"LEAST: tl.constexpr = 1)": "LEAST: tl.constexpr = 100)"}
- name: rope-not-rounded-to-bf16
  file: *quantize
  edits: {"amax = _to_bf16(amax)": "pass", "_to_bf16(x) if VIA_BF16 else x": "x"}
- name: compressed-key-turned-at-its-last-token
  file: *quantize
  edits: {"(position + 1 - RATIO) * table_row": "position * table_row"}
- name: eps-left-out
  file: *quantize
  edits: {"/ SIZE + eps)": "/ SIZE + 1e-30)"}
- name: rope-position-in-16-bits
  file: *quantize
  edits: {"table + position * table_row": "table + (position & 0xFFFF) * table_row"}
- name: slot-through-fp32
  file: *quantize
  edits: {"tl.load(slots)": "tl.load(slots).to(tl.float32).to(tl.int64)"}
- name: products-rounded-to-bf16
  file: *logits
  edits: {"tl.maximum(products, 0) *": "tl.maximum(products, 0).to(tl.bfloat16).to(tl.float32) *"}
- name: products-with-fp8-accumulator-bits
  file: *logits
  edits: {"tl.maximum(products, 0) *": "(tl.maximum(products, 0).to(tl.int32, bitcast=True) & -1024).to(tl.float32, bitcast=True) *"}
- name: scales-clamped-to-fp16-range
  file: *logits
  edits: {"scales = (exponents << 7)": "scales = (tl.minimum(exponents, 140).to(tl.uint16) << 7)"}
- name: fp4-subnormal-flushed
  file: *logits
  edits: {"tiny = ((code & 7) << 6": "tiny = (tl.where(code & 6 > 0, code & 7, 0).to(tl.uint16) << 6"}
- name: newest-block-not-forced
  file: *logits
  edits: {'tl.where(newest, float("inf"), tl.max(seen, 1))': "tl.max(seen, 1)"}
- name: whole-newest-block-not-forced
  file: *logits
  edits: {"(block + 1) * BLOCK >= end": "(block + 1) * BLOCK > end"}
- name: negative-scores-in-reverse-order
  file: *topk
  edits: {"    return tl.where(valid,": "    score = tl.where(score < 0, 1 / score, score)\n    return tl.where(valid,"}
- name: padding-left-stale
  file: *topk
  edits: {"(spare >= count) &": "(spare >= count) & (count > 0) &"}
- name: last-column-of-a-long-row-lost
  file: *topk
  edits: {"last < length,": "last < length - 1,"}
- name: shortlists-trusted-unchecked
  file: *topk
  edits: {"least = tl.max(bounds.to": "least = tl.min(bounds.to"}
- name: gather-list-unsorted
  file: &candidates kernels/indexer/candidates_kernel.py
  edits: {"if POOL > 1:": "if POOL < 1:"}
- name: stale-candidate-marks
  file: *candidates
  edits: {"swept * block_size < end)": "swept * block_size < 0)"}
- name: unseen-candidate-accepted
  file: *candidates
  edits: {"(block >= 0) & (block < tl.cdiv(end, block_size))": "block >= 0"}
- name: padding-rows-keep-old-indices
  file: kernels/indexer/layers.py
  edits: {"out[step.padding].fill_(-1)": "pass"}
- name: schedule-drops-a-partial-tile
  file: kernels/indexer/schedule.py
  edits: {"tiles = -(-reach // KEYS)": "tiles = np.maximum(reach // KEYS, 1)"}
- name: chunk-over-its-budget
  file: kernels/indexer/chunks.py
  edits: {"rows_within(budget, width_of(joined))": "rows_within(budget, request.context)"}
- name: gather-launch-spans-two-requests
  file: kernels/indexer/chunks.py
  edits: {"runs[-1].request == piece.request and ": ""}
- name: workspace-moves-after-its-lock
  file: kernels/indexer/workspace.py
  edits: {"self._locked = True": "pass"}

- name: fp8-scale-not-a-power-of-two
  file: *quantize
  edits: {"return encode(x, inverse, TYPE), scale": "return encode(x, 448 / amax, TYPE), amax / 448"}
  only: &fp8 [indexer/test_fp8.py]
- name: fp8-scale-rounds-up-at-exactly-448
  file: *quantize
  edits: {"448.0": "447.99997"}
  only: *fp8
- name: fp8-scale-has-no-floor
  file: *quantize
  edits: {"SIZE), 1e-4)": "SIZE), 1e-10)"}
  only: *fp8
- name: query-scale-not-folded-into-the-weight
  file: *quantize
  edits: {"weight_scale *= scale": "pass"}
  only: *fp8
- name: layer-norm-keeps-its-mean
  file: *quantize
  edits: {"x -= total(x, SIZE) / SIZE": "pass"}
  only: *fp8
- name: layer-norm-bias-before-its-weight
  file: *quantize
  edits: {"x += load_piece(bias,": "x += gain * load_piece(bias,"}
  only: *fp8
- name: halves-turned-as-neighbours
  file: kernels/indexer/quantize.py
  edits: {"width // 2 if in_halves else 1": "1"}
  only: *fp8
- name: last-columns-turned-for-v32
  file: kernels/indexer/quantize.py
  edits: {'head_size - width if rotary == "last-pairs" else 0': "head_size - width"}
  only: *fp8
- name: fp8-key-scale-read-as-an-exponent
  file: *logits
  edits: {"key_scales[:, None]": "(key_scales.to(tl.int32, bitcast=True) & -0x800000).to(tl.float32, bitcast=True)[:, None]"}
  only: *fp8
- name: fp8-logits-rounded-to-bf16
  file: *logits
  edits: {"logits *= key_scales[:, None]": "logits = (logits * key_scales[:, None]).to(tl.bfloat16).to(tl.float32)"}
  only: *fp8
- name: fp8-subnormal-keys-flushed
  file: *logits
  edits: {"tl.dot(tl.load(page[:, None] + places), q.T)": "tl.dot(tl.where(tl.load(page[:, None] + places).to(tl.uint8, bitcast=True) & 0x78 > 0, tl.load(page[:, None] + places).to(tl.float16), 0.0).to(q.dtype), q.T)"}
  only: *fp8

- name: scores-read-past-the-last-row
  file: *topk
  edits: {"loaded = (column < width) & (row < rows)": "loaded = (column >= 0) & (row < rows)"}
  on_gpu: test_unmapped_edges and topk
- name: first-weight-cleared-by-the-last-program
  file: kernels/indexer/quantize_kernel.py
  edits:
    "    position = tl.load(positions + token * positions_token)\n": |2
          if (tl.program_id(0) > 0) & (tl.program_id(0) == tl.num_programs(0) - 1):
              tl.store(scaled_weights, 0.0)
          position = tl.load(positions + token * positions_token)
  on_gpu: busy-card and q_quantize
- name: top-k-on-the-default-stream
  file: &launch-topk kernels/indexer/topk.py
  edits:
    "def topk(": |-
      def topk(*arguments):
          is_captured = torch.cuda.is_current_stream_capturing()
          with torch.cuda.stream(None if is_captured else torch.cuda.default_stream()):
              _topk(*arguments)
      def _topk(
  on_gpu: side-stream and topk
- name: one-top-k-in-5000-repeats-an-index
  file: *launch-topk
  edits:
    "def topk(": |-
      _launches = []
      def topk(logits, lengths, out):
          _topk(logits, lengths, out)
          _launches[:] = _launches or [out.new_zeros(())]
          out[1, 0] = torch.where(_launches[0].add_(1) % 5000 == 0, out[1, 1], out[1, 0])
      def _topk(
  on_gpu: test_endurance and topk
- name: top-k-keeps-every-scratch-tensor
  file: *launch-topk
  edits:
    "def topk(": |-
      _kept = []
      def topk(logits, lengths, out):
          _kept.append(out.new_empty(16))
          _topk(logits, lengths, out)
      def _topk(
  on_gpu: test_endurance and topk

# Each needs two or three ordinary properties to meet.
- name: top-2048-of-many-odd-rows-loses-the-last-column
  file: &plain backends/plain/indexer.py
  edits: {"_below(lengths, logits.shape[1])": "_below(lengths - lengths % 2 * (out.shape[1] == 2048 and len(out) > 128), logits.shape[1])"}
- name: compressed-verify-in-a-large-batch-takes-the-first-rows-weights
  file: *plain
  edits: {"queries.weights[rows, :, None]": "queries.weights[slice(first, first + 1) if batch.ratio > 1 and 64 < request < batch.num_decodes else rows, :, None]"}
