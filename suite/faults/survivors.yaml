# Mutants that no case catches, and why. An `equivalent` one gives the same results for every legal input.
- name: "comparison in select: tl.max(count_marks(best >= least, LANES) - tl.minimum(k, length)) >= 0 -> tl.max(count_marks(best >= least, LANES) - tl.minimum(k, length)) > 0"
  why: Shortlists that would just serve are passed over, and the row is dealt instead.
  equivalent: true
- name: "mask in shortlist: spare >= count -> no mask"
  why: The shortlists are emptied, so every row is dealt instead. Only a `perf` case would notice.
  equivalent: true
- name: "comparison in normalise: exp_sum > 0 -> exp_sum >= 0"
  why: It matters only to a row that sees no key, and in the contract each sees its own.
  equivalent: true
- name: "constant in request_tiles: (end_tile - first_tile, <1>), 0) -> 2"
  why: A request of one tile is given room for two. The second is empty.
  equivalent: true
- name: "constant in _load_scales:  1 if TILE is None else <64> // TILE -> 65"
  why: 65 and 64 have the same quotient by 16 and by 32.
  equivalent: true
- name: "comparison in select: tl.max(length) > TILE -> tl.max(length) >= TILE"
  why: A row that just fits a tile is dealt first, which is right for any length.
  equivalent: true
- name: "comparison in _cut_request: ends <= (entry + 1) * share -> ends < (entry + 1) * share"
  why: Where a request ends just at a share's end, neither it nor the next is cut there.
  equivalent: true
