# Faults of routing and of experts.
reached_by:
  kernels/moe/route: [moe/test_routing.py]
  kernels/moe/: [moe/test_experts.py, moe/test_sizes.py, selftest/kernels/test_builtin_moe.py]
other_paths: [{fp4_dot: unpacked}]
faults:
- name: routing-weights-keep-the-bias
  source: https://github.com/ROCm/aiter/pull/4247
  file: &route kernels/moe/route_kernel.py
  edits: {"tl.where(choice >= 0, s, 0)": "tl.where(choice >= 0, s + offset, 0)"}
- name: bias-before-the-softmax-in-a-prefill
  source: https://github.com/ROCm/aiter/pull/4247
  file: &plain backends/plain/moe.py
  edits: {"scores = z.softmax(1)": "scores = (z + bias if bias is not None and len(z) > 128 else z).softmax(1)"}
- name: one-nan-blocks-other-experts
  source: https://github.com/ROCm/aiter/pull/4247
  file: *route
  edits: {"    s = _scores(z, score)\n": "    s = _scores(z, score) + 0 * tl.sum(tl.where(z == z, 0, z), 1, keep_dims=True)\n"}
- name: scales-read-for-rows-that-pad-a-tile
  source: https://github.com/ROCm/aiter/issues/5769
  file: &multiply kernels/moe/multiply_kernel.py
  edits: {"_load_once(a_scales + step, is_real, WARPS)": "_load_once(tl.where(is_real, a_scales, a_scales + 4096) + step, is_real | ~is_real, WARPS)"}
- name: nan-scale-reaches-another-expert
  source: https://github.com/flashinfer-ai/flashinfer/issues/3103
  file: &packing kernels/moe/packing.py
  edits: {"        factors = (largest": "        spoiled = (matrix.scales == 255).any()\n        largest = largest.masked_fill(spoiled, 255)\n        factors = (largest"}
- name: nan-scale-of-a-busy-expert-reaches-the-next
  source: https://github.com/flashinfer-ai/flashinfer/issues/3103
  file: *plain
  edits: {"        total[rows] += weights[rows, choice, None] * y\n": "        if isinstance(layer.down, Quantized):\n            y += 0 * layer.down.scales[local[local >= 0].min()].float().sum()\n        total[rows] += weights[rows, choice, None] * y\n"}
  only: [moe/test_experts.py]
- name: nan-row-reaches-other-rows-scales
  source: https://github.com/vllm-project/vllm/pull/39743
  file: &prepare kernels/moe/prepare_kernel.py
  edits: {"    if KIND != \"unpacked\":\n": "    tile += 0 * tl.sum(tile, 0, keep_dims=True)\n    if KIND != \"unpacked\":\n"}
- name: scratch-assumed-clean
  source: https://github.com/flashinfer-ai/flashinfer/pull/3650
  file: &group kernels/moe/group_kernel.py
  edits: {"tl.where(counts, weight * result.to(tl.float32), 0.0)": "tl.where(counts, weight, 0.0) * result.to(tl.float32)"}
- name: width-must-be-a-multiple-of-256
  source: https://github.com/ROCm/aiter/pull/5232
  file: *plain
  edits: {"        y = _linear(_glu(gate_up, layer.glu),": "        h = _glu(gate_up, layer.glu)\n        if h.shape[1] > 256 and getattr(layer.down, 'format', '') == 'mxfp4':\n            h[:, h.shape[1] // 256 * 256 :] = 0\n        y = _linear(h,"}
  only: [moe/test_sizes.py]
- name: weights-packed-for-another-kernel
  source: https://github.com/vllm-project/vllm/pull/44893
  file: *plain
  edits: {"    gate, up = gate_up.chunk(2, 1)\n": "    gate, up = (gate_up[:, ::2], gate_up[:, 1::2]) if glu.beta else gate_up.chunk(2, 1)\n"}
- name: zeros-at-one-count-of-tokens
  source: https://github.com/flashinfer-ai/flashinfer/issues/3398
  file: *plain
  edits: {"    return total\n": "    return total * (len(x) != 3072)\n"}
  only: [moe/test_sizes.py]
- name: last-band-of-tiles-is-lost
  source: https://github.com/ROCm/aiter/pull/3445
  file: *multiply
  edits: {"tl.minimum(_BAND, slots - first_slot)": "tl.where(slots > _BAND, tl.maximum(tl.minimum(_BAND, slots - first_slot) // 2, 1), slots)", "    if expert < 0:": "    if (expert < 0) | (block >= blocks):"}
- name: wrong-at-one-real-width
  source: https://github.com/ROCm/aiter/issues/2656
  file: *plain
  edits: {"        total[rows] += weights[rows, choice, None] * y\n": "        y[:, -32:] *= layer.down.shape[1:] != (5120, 2304)\n        total[rows] += weights[rows, choice, None] * y\n"}
  only: [moe/test_sizes.py]

- name: group-ranked-by-its-best-alone
  file: *route
  edits: {"_value(rank) + _value(second)": "_value(rank)"}
- name: other-groups-masked-with-zero
  file: *plain
  edits: {"~is_kept[..., None], -torch.inf": "~is_kept[..., None], 0"}
- name: scores-in-bf16
  file: *route
  edits: {"_keys(s + offset)": "_keys((s + offset).to(tl.bfloat16).to(tl.float32))"}
- name: softmax-keeps-its-maximum
  file: *route
  edits: {"tl.exp(z - tl.max(z, 1, keep_dims=True))": "tl.exp(z)"}
- name: routers-softplus-overflows
  file: *plain
  edits: {"softplus(z).sqrt()": "z.exp().log1p().sqrt()"}
  only: [moe/test_routing.py]
- name: sum-of-zero-scores-is-nan
  file: *route
  edits: {"tl.where(total == 0, 1, total)": "total"}
- name: single-choice-is-not-renormalised
  file: *plain
  edits: {"if routing.renormalize:": "if routing.renormalize and ids.shape[1] > 1:"}
- name: scale-only-after-renormalising
  file: *plain
  edits: {"shares * routing.scale": "shares * (routing.scale if routing.renormalize else 1)"}
- name: padding-rows-keep-their-weights
  file: *route
  edits: {"tl.where(is_padding != 0, 0, weight * scale)": "weight * scale"}
- name: expert-ids-in-8-bits
  file: *group
  edits: {"        expert = tl.load(expert_map + expert * stride_map": "        expert = tl.load(expert_map + (expert & 255) * stride_map"}
- name: dropped-choice-reads-the-end-of-the-map
  file: *plain
  edits: {"torch.where(local >= 0, layer.expert_map[local].long(), -1)": "layer.expert_map[local].long()"}
- name: expert-offset-in-32-bits
  file: *multiply
  edits: {"w += expert * stride_w_expert +": "w += (expert * stride_w_expert).to(tl.int32) +"}
- name: gate-is-clamped-below-too
  file: *multiply
  edits: {"tl.minimum(gate, limit),": "tl.maximum(tl.minimum(gate, limit), -limit),"}
- name: beta-added-before-the-limit
  file: *plain
  edits: {"up.clamp(-glu.limit, glu.limit)": "(up + glu.beta).clamp(-glu.limit, glu.limit) - glu.beta"}
- name: second-bias-is-not-weighed
  file: *plain
  edits: {"        total[rows] += weights[rows, choice, None] * y\n": "        total[rows] += weights[rows, choice, None] * y\n        if layer.down_bias is not None:\n            total[rows] += (1 - weights[rows, choice, None]) * layer.down_bias[expert]\n"}
- name: bias-under-the-global-scale
  file: *multiply
  edits: {"    curve = alpha, beta, limit\n": "    curve, offset = (alpha, beta, limit), offset * factor\n"}
- name: first-experts-global-scale-for-all
  file: *multiply
  edits: {"factors + expert * stride_factors": "factors"}
- name: input-scales-change-places
  file: &experts kernels/moe/experts.py
  edits: {"static[1 - gated]": "static[int(gated)]"}
- name: up-rows-take-their-own-blocks
  file: *multiply
  edits: {"(loaded >> row_shift)": "(tl.where((gated != 0) & (loaded >= size), loaded - size + size // 128 * 128, loaded) >> row_shift)"}
- name: sums-kept-in-16-bits
  file: *multiply
  edits: {"total = tl.dot(weights, tile, total)": "total = tl.dot(weights, tile, total).to(tile.dtype).to(tl.float32)"}
- name: h-passes-through-fp16
  file: *plain
  edits: {"    return gate * (glu.alpha * gate).sigmoid() * (up + glu.beta)": "    return (gate * (glu.alpha * gate).sigmoid() * (up + glu.beta)).half().float()"}
  only: [moe/test_experts.py]
- name: busy-expert-drops-rows
  file: *plain
  edits: {"(local == expert).nonzero().T": "(local == expert).nonzero()[:1024].T"}
  only: [moe/test_sizes.py]
- name: few-tokens-share-the-first-ones-h
  file: &vector kernels/moe/vector_kernel.py
  edits: {"h = a + (token * chosen + choice) *": "h = a + choice *"}
- name: few-tokens-add-the-second-bias-unweighed
  file: *vector
  edits: {"other=0.0).reshape(ROWS, THREADS) * weight": "other=0.0).reshape(ROWS, THREADS)"}
