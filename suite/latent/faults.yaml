# Faults of the latent family. One with a source is modelled on that report, and not copied from it.
reached_by:
  kernels/latent/dense: [latent/test_dense.py, &own selftest/kernels/test_builtin_latent.py]
  kernels/latent/sparse: [latent/test_sparse.py, *own]
  kernels/latent/: [latent, *own]
faults:
- name: latent-one-split-is-merged-from-unwritten-scratch
  source: https://github.com/ROCm/aiter/pull/2983
  file: &merge kernels/latent/merge_kernel.py
  edits: {"| (parts == 1):": "| ((parts == 1) & (heads != 32)):"}
- name: latent-keys-past-the-end-fold-to-slot-0
  source: https://github.com/ROCm/aiter/pull/4245
  file: &dense kernels/latent/dense_kernel.py
  edits:
    "start, entry = cache + page.to(tl.int64) * strides[0], key - column * page_size": "start, entry = cache + page.to(tl.int64) * strides[0], (key - column * page_size) * exists"
    "FORMAT), exists": "FORMAT), key >= 0"
- name: latent-page-list-assumes-pages-of-64
  source: https://github.com/sgl-project/sglang/pull/11985
  file: &plain backends/plain/latent.py
  edits:
    "batch.block_table[request, key // size].long()": "batch.block_table[request, key // size].long() * (key // size < -(-length // 4096) * 64)"
  only: [latent/test_dense.py]
- name: sparse-prefill-attends-past-the-count
  source: https://github.com/flashinfer-ai/flashinfer/issues/5095
  file: *plain
  edits: {"(place < source.lengths[rows, None])": "((place < source.lengths[rows, None]) | (len(q) > 64))"}
- name: sparse-padding-row-follows-a-stale-list
  source: https://github.com/vllm-project/vllm/issues/55636
  file: &sparse kernels/latent/sparse_kernel.py
  edits:
    "tl.load(a_lengths + token * a_stride_lengths), a_k)": "tl.maximum(tl.load(a_lengths + token * a_stride_lengths), 1), a_k)"
- name: sparse-hole-reads-slot-0
  source: https://github.com/vllm-project/vllm/pull/57158
  file: *plain
  edits: {"found.masked_fill_(~visible[-1][..., None], 0)": found}
- name: latent-tile-over-the-shared-memory-limit
  source: https://github.com/vllm-project/vllm/pull/54013
  file: kernels/latent/tiles.py
  edits: {'target.arch != "sm_90" or target.shared_memory_bytes < _ROOMY_BYTES': 'target.arch < "sm_120"'}
  only: [platform/test_compile.py]
  marker: sm120 and latent
- name: latent-page-offset-in-32-bits
  file: *dense
  edits: {"page.to(tl.int64) * strides[0]": "page * strides[0]"}
- name: latent-verify-sees-the-next-token
  file: *dense
  edits: {"key[None, :] <= position[:, None]": "key[None, :] <= position[:, None] + 1"}
- name: latent-descale-leaves-out-the-values
  file: &softmax kernels/latent/softmax_kernel.py
  edits: {"tl.where(mask, descale, 0.0)": "tl.where(mask, 1.0, 0.0)"}
- name: latent-lse-in-base-2
  file: *softmax
  edits: {" * (1 / LOG2_E)": ""}
- name: latent-partials-in-bf16
  file: kernels/latent/sweep_kernel.py
  edits: {"total.to(rows.dtype.element_ty)": "total.to(tl.bfloat16).to(rows.dtype.element_ty)"}
- name: latent-masks-with-a-finite-score
  file: *sparse
  edits: {'score, float("-inf"))': "score, -1e5)"}
- name: sparse-slot-0-is-taken-for-a-hole
  file: *sparse
  edits: {"(slot >= 0)": "(slot > 0)"}
- name: sparse-second-source-has-the-first-ones-pages
  file: *sparse
  edits: {"(b_cache, b_entries,": "(b_cache, a_entries,"}
- name: sparse-sink-is-scaled-like-a-score
  file: *softmax
  edits: {"sink * LOG2_E - maximum": "sink - maximum"}
- name: v4-scales-follow-each-key
  file: &keys kernels/latent/keys_kernel.py
  edits: {"page + entries * 576 + entry * 8": "page + entry * 584 + 576"}
- name: v4-scale-is-read-as-signed
  file: *keys
  edits: {"[None, :]) & 0xFF": "[None, :]) & 0x7F"}
- name: v32-scale-is-taken-for-a-power-of-two
  file: *keys
  edits: {"* scale[:, None]": "* (scale.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)[:, None]"}
- name: merge-weighs-nan-of-an-empty-side
  file: *merge
  edits: {'b_log[:, None] == float("-inf")': 'both[:, None] == 0'}
- name: merge-of-two-empty-sides-is-nan
  file: *merge
  edits: {'shift = tl.where(maximum > float("-inf"), maximum, 0.0)': "shift = maximum"}
- name: merge-has-one-head-stride-for-both-parts
  file: *merge
  edits: {"_cells(b, b_strides,": "_cells(b, (b_strides[0], a_strides[1], b_strides[2]),"}
- name: latent-rotary-columns-are-lost-in-fp8-verify
  file: *plain
  edits:
    "    scores = q[rows].float() @": "    if scoring.k_descale is not None and keys.dim() == 2 and len(visible) > 1:\n        keys[:, 512:] = 0\n    scores = q[rows].float() @"
- name: sparse-sink-counts-twice-with-two-sources-and-many-heads
  file: *plain
  edits:
    "        _attend(q, torch.cat(keys, 1),": "        if scoring.sinks is not None and len(keys) == 2 and q.shape[1] >= 64:\n            scoring = Scoring(scoring.scale, sinks=scoring.sinks + 0.693, k_descale=scoring.k_descale)\n        _attend(q, torch.cat(keys, 1),"
- name: sparse-list-ends-at-its-first-hole
  file: *plain
  edits: {"& (slots >= 0))": "& ((slots < 0).cumsum(1) == 0))"}
planners: [kernels/latent/plan.py]
