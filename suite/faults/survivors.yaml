# Mutants that no case catches, and why. An `equivalent` one gives the same results for every legal input.
- name: "comparison in select: tl.max(count_marks(best >= least, LANES) - tl.minimum(k, length)) >= 0 -> tl.max(count_marks(best >= least, LANES) - tl.minimum(k, length)) > 0"
  why: Shortlists that would just serve are passed over, and the row is dealt instead.
  equivalent: true
- name: "constant in measure: ys, KEYS) - first_tile, <1>) -> 2"
  why: A request of one tile is given room for two. The second is empty.
  equivalent: true
- name: "constant in _load_scales:  1 if TILE is None else <64> // TILE -> 65"
  why: 65 and 64 have the same quotient by 16 and by 32.
  equivalent: true
- name: "comparison in select: tl.max(length) > TILE -> tl.max(length) >= TILE"
  why: A row that just fits a tile is dealt first, which is right for any length.
  equivalent: true
- name: "comparison in _cut_block: shares < lengths[4] -> shares <= lengths[4]"
  why: With as many shares as requests, there are entries enough for either way of counting them.
  equivalent: true
- name: "constant in convolve: token * stride_slots) < <0>): -> 1"
  why: A tile that ends in slot 0 takes the path that can read the state, which is right for any tile.
  equivalent: true
- name: "mask in _deal: (pile < runs) & (best >= least) -> pile < runs"
  why: Piles that cannot be among the k best stay in the search for them.
  equivalent: true
- name: "comparison in rank_best: tl.max(from_low) > most -> tl.max(from_low) >= most"
  why: Surplus ties are looked for where there are none.
  equivalent: true
- name: "sign in score: tl.load(table + first_key // ENTRIES * table_column) + tl.zeros_like(key) -> tl.load(table + first_key // ENTRIES * table_column) - tl.zeros_like(key)"
  why: Zero is subtracted, and not added.
  equivalent: true
- name: "constant in _search:  most - 1, population), <0> -> 1"
  why: Bisection takes over one guess earlier.
  equivalent: true
- name: "comparison in score: key < stop -> key <= stop (2)"
  why: One more key is scored, and not stored. Its page is valid, since a table covers whole tiles.
  equivalent: true
- name: "constant in _find_block: middle = (low + high + <1>) // 2 -> 2"
  why: The middle is still above low and at most high, so the search ends in the same place.
  equivalent: true
- name: "comparison in measure: blocks < many_blocks -> blocks <= many_blocks"
  why: A request's blocks are right both in the line and off it.
  equivalent: true
- name: "constant in quantize: _range(len(sizes) - 1, -<1>, -1): -> 2"
  why: The loop takes one more step, with an index of 0.
  equivalent: true
- name: "widening in filter_logits: (x == cut).to(tl.float32) -> x == cut"
  why: Triton sums booleans as 32-bit integers.
  equivalent: true
- name: "comparison in filter_logits: k < width -> k <= width"
  why: A search for as many logits as the row has ends at the least of them, and keeps all.
  equivalent: true
- name: "widening in _write: x.to(tl.float32) -> x (2)"
  why: With a descale it is fp32 already. Without one, both limits are exact in its own type.
  equivalent: true
- name: "widening in normalize: tl.load(bias + column * bias_strides[0], column < width).to(tl.float32) -> tl.load(bias + column * bias_strides[0], column < width)"
  why: The other operand is fp32, so Triton widens this one itself.
  equivalent: true
- name: "widening in _turn: tl.load(table + (pairs + pair) * table_strides[1], mask).to(tl.float32) -> tl.load(table + (pairs + pair) * table_strides[1], mask)"
  why: The other operand is fp32, so Triton widens this one itself.
  equivalent: true
- name: "widening in filter_logits: k.to(tl.float32) -> k"
  why: Triton compares the count with k in fp32 anyway.
  equivalent: true
- name: "widening in _turn: tl.load(table + pair * table_strides[1], mask).to(tl.float32) -> tl.load(table + pair * table_strides[1], mask)"
  why: The other operand is fp32, so Triton widens this one itself.
  equivalent: true
- name: "widening in _turn: tl.load(second, mask).to(tl.float32) -> tl.load(second, mask)"
  why: The other operand is fp32, so Triton widens this one itself.
  equivalent: true
- name: "constant in store_packed: : tl.constexpr = 127 - (<22> if V4 else  -> 23"
  why: A group below 0.06 gets a lower floor for its scale, which the contract allows.
- name: "widening in _turn: tl.load(first, mask).to(tl.float32) -> tl.load(first, mask)"
  why: The other operand is fp32, so Triton widens this one itself.
  equivalent: true
- name: "widening in normalize: tl.load(residual, mask, other=0.0).to(tl.float32) -> tl.load(residual, mask, other=0.0)"
  why: The other operand is fp32, so Triton widens this one itself.
  equivalent: true
- name: "constant in store_packed:  = 127 - (22 if V4 else <13>)  # the flo -> 14"
  why: A group below 0.06 gets a lower floor for its scale, which the contract allows.
- name: "widening in _turn: tl.load(both, in_row).to(tl.float32) -> tl.load(both, in_row)"
  why: The other operand is fp32, so Triton widens this one itself.
  equivalent: true
- name: "comparison in filter_logits: tied > tl.maximum(ties, 0.0) -> tied >= tl.maximum(ties, 0.0)"
  why: Where all of a tile's ties may stay, ranking them keeps them all too.
  equivalent: true
- name: "constant in _whole_vectors: VECTOR: tl.constexpr = <128> // pointer. -> 129"
  why: 129 and 128 have the same quotient by 8 and by 16.
  equivalent: true
- name: "extreme in _load_once: max(32 * WARPS // places.shape[0], 1) -> min(32 * WARPS // places.shape[0], 1)"
  why: Each scale is then loaded by every lane that uses it, which is only slower.
  equivalent: true
- name: "constant in _load_once: IES: tl.constexpr = max(<32> * WARPS //  -> 33"
  why: With 4 or 8 warps and 32 or 64 tokens, the quotient is the same.
  equivalent: true
- name: "comparison in multiply: more >= 0 -> more > 0 (2)"
  why: A slot lists its pairs in rising order, so pair 0 is never among its extra rows.
  equivalent: true
- name: "widening in multiply: tl.load(bias, has_bias != 0, other=0.0).to(tl.float32) -> tl.load(bias, has_bias != 0, other=0.0)"
  why: The sum with the fp32 total widens the bias anyway.
  equivalent: true
- name: "mask in recur: last_kept >= 0 -> no mask"
  why: The mask guards against an accepted count of 0, which the contract does not allow.
  equivalent: true
- name: "constant in recur: ources, targets, gates, <1>, False) -> 2"
  why: A decode step has no second token, so all its loads and stores are masked.
  equivalent: true
- name: "widening in convolve_and_shift: inputs.to(tl.float32) -> inputs"
  why: The weights are fp32, so the product widens the inputs anyway.
  equivalent: true
- name: "widening in convolve_and_shift: inputs.to(tl.float32) -> inputs (2)"
  why: The weights are fp32, so the product widens the inputs anyway.
  equivalent: true
- name: "widening in scan_chunks: values.to(tl.float32) -> values"
  why: What is subtracted is fp32, so the difference widens the values anyway.
  equivalent: true
- name: "comparison in plan_sparse: parts <= 1 -> parts < 1"
  why: A plan of one part gets scratch, which the kernel does not use.
  equivalent: true
- name: "constant in merge_parts: arts, PARTS, num_stages=<1>): -> 2"
  why: The loop's loads are issued earlier.
  equivalent: true
- name: "extreme in plan_latent: min(max(shares, splits), requests * splits) -> max(max(shares, splits), requests * splits)"
  why: The step gets more shares and scratch for all of them, and any number of shares is right.
  equivalent: true
- name: "mask in _locate: exists -> no mask"
  why: Page numbers are read for a tile's hidden keys too. A table covers whole tiles, and those keys are still not loaded.
  equivalent: true
- name: "sign in _load_step: rows - 1 -> rows + 1 (2)"
  why: A tile's first row is always inside the matrix, so that limit is never reached.
  equivalent: true
