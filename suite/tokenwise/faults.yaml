# Faults of the per-token steps.
reached_by:
  kernels/tokenwise/store: [tokenwise/test_stores.py, &serving tokenwise/test_serving.py]
  kernels/tokenwise/rope: [tokenwise/test_rope.py, *serving]
  kernels/tokenwise/norm: [tokenwise/test_norms.py, *serving]
  kernels/tokenwise/gate: [tokenwise/test_gates.py, *serving]
  kernels/tokenwise/filter: [tokenwise/test_sampling.py, *serving, selftest/kernels/test_builtin_tokenwise.py]
  kernels/tokenwise/: [tokenwise]
faults:
- name: store-encodes-fnuz-into-an-e4m3fn-cache
  source: https://github.com/ROCm/aiter/pull/4102
  file: &store kernels/tokenwise/store_kernel.py
  # NVIDIA has no fnuz type. A value's code in it is the e4m3fn code of twice that value.
  edits: {"tl.clamp(x.to(tl.float32),": "tl.clamp(2 * x.to(tl.float32),"}
- name: padding-token-stored-in-the-last-slot
  source: https://github.com/vllm-project/vllm/issues/43810
  file: &plain backends/plain/tokenwise.py
  edits: {"slot_mapping >= 0": "slot_mapping >= -1"}
- name: store-takes-the-page-stride-from-the-shape
  source: https://github.com/vllm-project/vllm/issues/49716
  file: *store
  edits: {"slot // page_size * page_stride": "slot // page_size * page_size * (584 if V4 else 656)"}
- name: store-offset-in-32-bits
  file: *store
  edits: {"cache + slot // page_size * strides[0]": "cache + (slot // page_size).to(tl.int32) * strides[0]"}
- name: store-takes-slot-0-for-padding
  file: *store
  edits: {"mask & (slot >= 0)": "mask & (slot > 0)"}
- name: values-stored-under-the-keys-descale
  file: *store
  edits: {"v_cache_strides, v_descale, slot": "v_cache_strides, k_descale, slot"}
- name: fp8-store-rounds-twice
  file: *store
  edits: {"x = x.to(tl.float32) * tl.div_rn(1.0, tl.load(descale))": "x = (x.to(tl.float32) * tl.div_rn(1.0, tl.load(descale))).to(x.dtype)"}
- name: fp8-store-flushes-subnormals
  file: *store
  edits: {"-MOST, MOST)": "-MOST, MOST)\n        x = tl.where(tl.abs(x) < 0.0078125, 0.0, x)"}
- name: packed-scale-doubles-at-448
  file: *store
  edits: {"448.0": "447.99997"}
- name: v4-scales-follow-a-page-of-64
  file: *store
  edits: {"page + page_size * 576": "page + tl.minimum(page_size, 32) * 576"}

- name: unturned-row-wins-a-race
  source: https://github.com/vllm-project/vllm/issues/52415
  file: *plain
  edits:
    "    if rotation.inverse:": |2-
          loses = torch.rand(len(q), 1, 1) < 30 / 4096
          cos, sin = cos.masked_fill(loses, 1), sin.masked_fill(loses, 0)
          if rotation.inverse:
- name: rope-turns-up-to-a-power-of-two
  source: https://github.com/sgl-project/sglang/issues/35096
  file: &rope kernels/tokenwise/rope_kernel.py
  edits: {"reshape(ROWS, 2 * COLUMNS), in_row)": "reshape(ROWS, 2 * COLUMNS), (token < tokens)[:, None])"}
- name: keys-turned-with-the-queries-strides
  source: https://github.com/hpcaitech/ColossalAI/pull/6444
  file: *rope
  edits: {"program - q_programs, k, k_strides": "program - q_programs, k, q_strides"}
- name: partial-rope-pairs-across-the-whole-head
  source: https://github.com/vllm-project/vllm/pull/43676
  file: *plain
  edits:
    "        a, b = first.float()": |2-
              if not rotation.interleaved and not rotation.offset:
                  second = x[..., x.shape[2] // 2 :][..., : first.shape[2]]
              a, b = first.float()
- name: rope-rounds-an-fp32-table
  file: *rope
  edits: {"pair * table_strides[1], mask).to(tl.float32)": "pair * table_strides[1], mask).to(x.dtype.element_ty).to(tl.float32)"}
- name: rope-rounds-a-product
  file: *rope
  edits: {"(a * cos - b * sin)": "((a * cos).to(x.dtype.element_ty) - b * sin)"}
- name: positions-in-16-bits
  file: *rope
  edits: {"table += position[:, None]": "table += position[:, None] % 65536"}

- name: norm-offset-in-32-bits
  source: https://github.com/vllm-project/vllm/issues/43390
  file: &norm kernels/tokenwise/norm_kernel.py
  edits: {"(row // heads).to(tl.int64)": "(row // heads)"}
- name: norm-assumes-adjacent-columns
  source: https://github.com/ModelTC/LightLLM/issues/1467
  file: *norm
  edits: {"at(x, x_strides, token": "at(x, (x_strides[0], x_strides[1], 1), token"}
- name: norm-divides-by-the-padded-width
  file: *norm
  edits: {"keep_dims=True) / width + eps)": "keep_dims=True) / COLUMNS + eps)"}
- name: eps-added-outside-the-root
  file: *norm
  edits: {"z *= tl.rsqrt(tl.sum(z * z, 1, keep_dims=True) / width + eps)": "z /= tl.sqrt(tl.sum(z * z, 1, keep_dims=True) / width) + eps"}
- name: squares-in-16-bits
  file: *norm
  edits: {"tl.sum(z * z, 1": "tl.sum((z * z).to(x.dtype.element_ty).to(tl.float32), 1"}
- name: weight-offset-added-in-16-bits
  file: *norm
  edits: {"gain.to(tl.float32) + weight_offset": "(gain.to(tl.float32) + weight_offset).to(gain.dtype)"}
- name: norm-loses-its-last-column
  file: *norm
  edits: {"tl.sum(z * z, 1": "tl.sum(tl.where((column < width - 1) | (width < 4096), z * z, 0.0), 1"}
- name: gate-applied-before-the-norm
  file: *norm
  edits: {"    if gate is not None:\n        g =": "    if gate is not None:\n        gate_first = 1\n        g ="}

- name: limit-dropped-without-an-alpha
  source: https://github.com/sgl-project/sglang/pull/31935
  file: &gate kernels/tokenwise/gate_kernel.py
  edits: {"    gate, up = tl.minimum": "    limit = tl.where(linear == 1, 3e38, limit)\n    gate, up = tl.minimum"}
- name: gate-clamped-on-both-sides
  file: *gate
  edits: {"tl.minimum(gate, limit)": "tl.clamp(gate, -limit, limit)"}
- name: beta-added-before-the-clamp
  file: *gate
  edits: {"tl.clamp(up, -limit, limit)": "tl.clamp(up + beta, -limit, limit) - beta"}
- name: gelu-computed-by-tanh
  file: *gate
  edits: {"    if ERF:": "    if False:"}
- name: activation-overflows-in-exp
  file: *gate
  edits: {"gate /= 1 + tl.exp(-gate * (linear + cubic * gate * gate))": "e = tl.exp(gate * (linear + cubic * gate * gate))\n        gate *= e / (1 + e)"}

- name: filter-assumes-contiguous-rows
  source: https://github.com/vllm-project/vllm/issues/42684
  file: &filter kernels/tokenwise/filter_kernel.py
  edits: {"logits + token * strides[0]": "logits + token * width"}
- name: row-of-nan-writes-at-a-stale-index
  source: https://github.com/ROCm/aiter/pull/3658
  file: *filter
  edits: {"    if ks is not None:": "    if top == -_INFINITY:\n        tl.store(row[0] + width + 3, 0.0)\n    if ks is not None:"}
- name: filter-asks-for-too-much-shared-memory
  source: https://github.com/modular/modular/issues/6488
  file: *filter
  edits: {"first, first\n    for start in range(0, row[2], BLOCK):": "first, first\n    for start in tl.range(0, row[2], BLOCK, num_stages=10):"}
  only: ["platform/test_compile.py::test_kernels_fit[tokenwise-sm120]"]
- name: top-k-collapses-beside-a-dominant-logit
  source: https://github.com/FlashML-org/FreeToken/pull/345
  file: *filter
  edits: {"if k < width:": "if (k < width) & (_split(row, best, cut, top, True)[0] > 1.001):"}
- name: nucleus-may-be-empty
  file: *filter
  edits: {"tl.exp(cut - top)), 1.0)": "tl.exp(cut - top)), 0.0)"}
- name: nucleus-not-renormalised-after-top-k
  file: *filter
  edits: {"goal = p * _split(row, best, cut,": "goal = p * _split(row, best, tl.minimum(cut, _LOWEST),"}
- name: filter-search-stops-at-a-tolerance
  file: *filter
  edits: {"while low < high:": "while low + 1e-5 < high:"}
- name: filter-softmax-without-its-maximum
  file: *filter
  edits: {"tl.exp(x - top) if": "tl.exp(x) * tl.exp(-top) if"}
- name: shortlist-taken-for-the-whole-row
  file: *filter
  edits: {"return first, second, tl.max(rest)": "return first, second, tl.minimum(tl.max(rest), -_INFINITY)"}
- name: ties-counted-afresh-in-each-tile
  file: *filter
  edits: {"        ties -= tied\n": ""}

# Each needs two or three ordinary properties to meet.
- name: large-fp16-store-to-fp8-does-not-saturate
  file: *plain
  edits: {"most = torch.finfo(dtype).max": "most = 256 if len(x) > 256 and x.dtype == torch.half else torch.finfo(dtype).max"}
- name: interleaved-rope-at-an-offset-ignores-inverse
  file: *plain
  edits: {"if rotation.inverse:": "if rotation.inverse and not (rotation.interleaved and rotation.offset):"}
- name: wide-norm-with-a-residual-drops-the-offset
  file: *plain
  edits: {"out.copy_(_normalized(z, weight, norm))": "out.copy_(_normalized(z, weight.float() - norm.weight_offset * (residual is not None and len(weight) > 2048), norm))"}
- name: top-k-stops-at-1024-beside-top-p
  file: *plain
  edits: {"rank >= k[:, None]": "rank >= k[:, None].clamp(max=None if p is None else 1024, min=1)"}
