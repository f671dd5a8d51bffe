"""Contents of one request's q [n, Hq, Dk], k [L, Hkv, Dk] and v [L, Hkv, Dv], in float64.

On noise, a long context averages every fault away. Each pattern makes one kind of fault large.
"""

import itertools
import math

import torch

_NEEDLE_SCORE = 24.0  # e^24 outweighs a million ordinary keys
_MARK = 8.0  # above any noise, so an fp8 cache holds it exactly
_MOST_DRAWN = 2**19


def normal_operands(case, draws, new, keys):
    (query_heads, kv_heads), (k_size, v_size) = case.heads, case.sizes
    q, k = _vectors(draws, new, query_heads, k_size), _vectors(draws, keys, kv_heads, k_size)
    return q, k, _vectors(draws, keys, kv_heads, v_size)


def _vectors(draws, tokens, heads, size):
    """Drawing is slow, so many vectors are windows on one sequence. No two start at one place."""
    if tokens * heads * size <= _MOST_DRAWN:
        return draws.normal(tokens, heads, size)
    windows = draws.normal(tokens * heads + size - 1).unfold(0, size, 1)
    return windows[draws.permutation(tokens * heads)].view(tokens, heads, size)


def _by_row(q, values):
    """`values` repeated over q's (token, head) rows, as [n, Hq]."""
    turn = torch.arange(len(q))[:, None] + torch.arange(q.shape[1])
    return torch.tensor(values, dtype=torch.float64)[turn % len(values)]


def normal(case, draws, new, keys, scale):
    """What a kernel's own unit tests use."""
    return normal_operands(case, draws, new, keys)


def noise(case, draws, new, keys, scale):
    """From peaked rows, which show errors in the scores, to flat ones."""
    q, k, v = normal_operands(case, draws, new, keys)
    return q * _by_row(q, [4, 1, 8, 0.25])[..., None], k, v


def needles(case, draws, new, keys, scale):
    """One key decides each row, and it lies at an edge. A better one lies just out of sight."""
    q, k, v = normal_operands(case, draws, new, keys)
    query_heads, kv_heads = case.heads
    last = torch.arange(keys - new, keys)[:, None].expand(new, query_heads)
    first = torch.tensor([[case.first_visible(n)] for n in range(keys - new, keys)]).expand_as(last)
    edges = torch.tensor(_edges(draws, int(first[-1, 0]), keys, case.page_size))

    period = min(max(query_heads, 3), 16)
    role = (_by_row(q, range(period)) + draws.python.randrange(period)) % period
    at_first, at_last = role == 0, role == 1
    turn = (role > 1).flatten().cumsum(0).view_as(role) - 1
    needle = edges[turn % len(edges)].clamp(first, last)
    needle = torch.where(at_first, first, torch.where(at_last, last, needle))
    lure = torch.where(at_first, first - 1, last + 1)
    has_lure = (at_first | at_last) & (lure >= 0) & (lure < keys)

    def aimed_at(position):
        key = k[position.clamp(0, keys - 1), torch.arange(query_heads) * kv_heads // query_heads]
        return key * _NEEDLE_SCORE / (scale * key.square().sum(-1, keepdim=True))

    return aimed_at(needle) + 1.25 * aimed_at(lure) * has_lure[..., None], k, v


def _edges(draws, first, end, page_size):
    """Positions in [first, end) on either side of a page, tile or segment boundary."""
    cuts = []
    for size in page_size, 16, 32, 64, 128, 256:
        cuts += [(end - 1) // size * size, (first // size + 1) * size]
    cuts += [2**power for power in range(9, end.bit_length())]
    segment_cuts = set()
    for segments, tile in itertools.product((16, 64), (16, 32, 64, 128)):
        start = first // tile * tile
        segment_cuts.update(range(start, end, math.ceil((end - start) / tile / segments) * tile))
    cuts += draws.python.sample(sorted(segment_cuts), len(segment_cuts))
    sides = [position for cut in cuts for position in (cut, cut - 1) if first <= position < end]
    return list(dict.fromkeys([*sides, first]))


def landmarks(case, draws, new, keys, scale):
    """Even a single row shows every feature, and the loss of a key at an edge.

    A few keys at the edges together weigh about as much as all others. One lies just behind the
    window or chunk. Scores are shifted to where a softcap bends them, or for some heads far from 0.
    """
    q, k, v = normal_operands(case, draws, new, keys)
    first = case.first_visible(keys - 1)
    edges = _edges(draws, first, keys, case.page_size)
    marked = [keys - 1, keys - new, first, max(first - 1, 0)]
    marked += draws.python.sample(edges, min(len(edges), 4))
    k[..., 0], k[..., 1] = _MARK, 0
    k[marked, :, 1] = _MARK
    q = q * (_by_row(q, [0.7, 4, 1, 0.3, 6]) / (scale * math.sqrt(case.sizes[0])))[..., None]
    shifts = [-0.4 * case.softcap] if case.softcap else [0, 0, 0, 95, 0, 0, -110]
    q[..., 0] = _by_row(q[:1], shifts) / (_MARK * scale)
    q[..., 1] = _by_row(q, [1, 0, 1, 1, 0]) * math.log(1 + (keys - first) / 4) / (_MARK * scale)
    return q.flip(0), k, v  # only the last token sees the last key, so it gets the first turn


def census(case, draws, new, keys, scale):
    """Every key counts: it is one of the few that reach its own (head, column) of the output."""
    q, k, v = normal_operands(case, draws, new, keys)
    (query_heads, kv_heads), (k_size, v_size) = case.heads, case.sizes
    classes = min(query_heads // kv_heads, k_size)
    cell = draws.permutation(keys * kv_heads).view(keys, kv_heads).argsort(0)
    k = (k / 4).scatter(2, (cell % classes)[..., None], 8.0)
    k[..., :classes] *= k[..., :classes] == 8
    own = (torch.arange(query_heads) % classes).expand(new, query_heads)
    q = (q / 2).scatter(2, own[..., None], _NEEDLE_SCORE / 8 / scale)
    mark = v[..., :1].sign() * draws.uniform(1, 2, keys, kv_heads, 1)
    return q, k, torch.zeros_like(v).scatter(2, (cell // classes % v_size)[..., None], mark)


def ramp(case, draws, new, keys, scale):
    """Scores far from 0 that rise or fall throughout, so the running maximum matters."""
    q, k, v = normal_operands(case, draws, new, keys)
    k[..., 0], k[..., 1] = 16, torch.linspace(-8, 8, keys, dtype=torch.float64)[:, None]
    # -20,000 is below the finite value with which some kernels mask.
    q[..., 0] = _by_row(q, [-200, 200, 0, -20_000, 90]) / (16 * scale)
    q[..., 1] = _by_row(q, [12, 150, -150]) / (16 * scale)
    return q, k, v


def sunken(case, draws, new, keys, scale):
    """Scores of minus a million, under any finite mask. Only a row with one key is left exact."""
    q, k, v = normal_operands(case, draws, new, keys)
    q[..., 0], k[..., 0] = -1e6 / (2048 * scale), 2048
    return q, k, v


def offset(case, draws, new, keys, scale):
    """Flat scores over values of one sign: a narrow accumulator stalls."""
    q, k, v = normal_operands(case, draws, new, keys)
    return q / 4, k, v / 8 + draws.uniform(1, 4, *v.shape[1:])


def pedestal(case, draws, new, keys, scale):
    """The first key weighs 2^11 times any other, but those others have most of the weight."""
    q, k, v = offset(case, draws, new, keys, scale)
    k[..., 0], k[0, :, 0] = 0, _MARK
    q /= 8
    q[..., 0] = 11 * math.log(2) / (_MARK * scale)
    return q, k, v


def mean(case, draws, new, keys, scale):
    """Equal scores. Over 2^n keys the weights are exact, so any second rounding shows."""
    q, k, v = normal_operands(case, draws, new, keys)
    return torch.zeros_like(q), k, v


def extremes(case, draws, new, keys, scale):
    """Magnitudes near the ends of the type's range, and for bf16 far beyond fp16's."""
    q, k, v = normal_operands(case, draws, new, keys)
    reach = 2.0 ** (12 if case.dtype == "float16" else 40)
    v = (v.clamp(-4, 4) + 8) * reach
    v[..., 1::2] /= 8 * reach**2
    return q / reach, k * reach, v


def saturated(case, draws, new, keys, scale):
    """Scores of up to hundreds of times the softcap, where e^(s/c) overflows."""
    q, k, v = normal_operands(case, draws, new, keys)
    return q * case.softcap * _by_row(q, [125, 0.3, 20, 1])[..., None], k, v


PATTERNS = {
    pattern.__name__: pattern
    for pattern in (
        normal, noise, needles, landmarks, census, ramp, sunken, offset, pedestal, mean, extremes,
        saturated,
    )
}  # fmt: skip
