"""Keys, and the queries that are aimed at them, in float64.

A key is its own value, and on noise a long context averages every fault away. So most patterns tag
their keys: the odd columns hold noise, and of the even ones only one is not 0. Few keys then reach
each even column of the output, and the loss of any key shows there.
"""

import math

import torch

from reference.formats import FORMATS

SIZE = 8.0  # of an ordinary element, so that the formats' scales lie on both sides of 1
PATTERNS = (
    "landmarks", "needles", "census", "noise", "normal", "ramp", "sunken", "offset", "mean",
    "extremes", "codes",
)  # fmt: skip
_DECISIVE = 24.0  # e^24 outweighs a million ordinary keys
_TAGS = 224  # the even columns before the last 64
_CONSTANT = 1  # the column through which a query shifts all its scores
_RISING = 3


def draw_keys(case, draws, count):
    """[count, Dk]. Drawing is slow, so they are windows on one sequence, from different places."""
    size, pattern = case.head_size, case.pattern
    sequence = SIZE * draws.normal(count + size - 1).clamp(-5, 5)
    if pattern == "codes":
        finite = FORMATS["e4m3fn"].values().nan_to_num()
        sequence = finite[draws.bytes(0, 256, count + size - 1).long()]
    keys = sequence.unfold(0, size, 1)[draws.permutation(count)]
    if pattern in ("landmarks", "census"):
        turn, classes = draws.permutation(count), _classes(case)
        keys[:, : 2 * _TAGS : 2] = 0
        tag = SIZE * draws.uniform(2, 4, count)
        keys[torch.arange(count), 2 * (turn // classes % _TAGS)] = tag
        if pattern == "census":
            keys[:, -64:] = 0
            keys[torch.arange(count), size - 64 + turn % classes] = SIZE
    if pattern in ("landmarks", "ramp", "sunken"):
        keys[:, _CONSTANT] = 4 * SIZE
    if pattern == "ramp":
        keys[:, _RISING] = torch.linspace(-4 * SIZE, 4 * SIZE, count, dtype=torch.float64)
    if pattern == "normal":  # as in a kernel's own tests
        keys /= SIZE
    if pattern == "offset":
        keys = keys / 8 + SIZE * (1 + torch.arange(size) % 7 / 3)
    return keys * _magnitudes(case) if pattern == "extremes" else keys


def _classes(case):
    return min(case.heads, 64) if case.pattern == "census" else 1


def _magnitudes(case):
    """Of each column: far outside fp16's range, and the same in each group of 128."""
    exponents = [30, 30, 30, 30, 30] if case.fp8 else [30, -30, 17, -20, 30]
    return torch.tensor(exponents).double().exp2().repeat_interleave(128)[: case.head_size]


def draw_queries(case, draws, keys, edges, lures, seen, scale):
    """[n, H, Dk], for rows that see about `seen` keys.

    A row's `edges` [n, any] are visible keys that kernels tend to lose, most likely first. Its
    `lures` [n, any] are keys that they tend to count though they are hidden, or -1.
    """
    shape, pattern = (len(edges), case.heads, case.head_size), case.pattern
    sequence = draws.normal(shape[0] * shape[1] + shape[2] - 1)
    noise = sequence.unfold(0, shape[2], 1)[draws.permutation(shape[0] * shape[1])].view(shape)
    q = noise / (scale * SIZE * math.sqrt(case.head_size))  # its scores are about normal
    turn = torch.arange(len(q)).flip(0)[:, None] + torch.arange(case.heads)

    def by_row(*values):
        return torch.tensor(values, dtype=torch.float64)[turn % len(values)][..., None]

    def shift_scores(amounts):
        q[..., _CONSTANT] = amounts / (4 * SIZE * scale)

    if pattern == "landmarks":  # flat rows count every key, and the others weigh one at an edge
        q *= by_row(0.7, 0.7, 0.3, 4, 0.7, 1, 0.5)
        q += by_row(0, 1, 0, 0, 1, 1, 0) * _aimed(
            keys, edges, lures, turn, math.log(3 * seen + 3), scale
        )
        softcap = getattr(case, "softcap", None)
        shifts = [-0.4 * softcap] if softcap else [0, 0, 0, 95, 0, 0, -110, 0]
        shift_scores(torch.tensor(shifts).double()[torch.arange(case.heads) % len(shifts)])
    elif pattern == "needles":
        q = _aimed(keys, edges, lures, turn, _DECISIVE, scale)
    elif pattern == "census":  # each head counts the keys of one class
        q = q / 4
        q[..., -64:] = 0
        q.scatter_(2, shape[2] - 64 + turn[..., None] % _classes(case), _DECISIVE / (SIZE * scale))
    elif pattern == "normal":
        q = noise
    elif pattern == "noise":
        q *= by_row(4, 1, 8, 0.25)
    elif pattern == "ramp":  # -20,000 is below the finite value with which some kernels mask
        shift_scores(by_row(-200, 200, 0, -20_000, 90)[..., 0])
        q[..., _RISING] = by_row(12, 150, -150)[..., 0] / (8 * SIZE * scale)
    elif pattern == "sunken":
        shift_scores(-1e6)
    elif pattern == "offset":
        q /= 8
    elif pattern == "extremes":
        q /= _magnitudes(case)
    elif pattern in ("mean", "codes"):
        q *= 0
    return q


def _aimed(keys, edges, lures, turn, score, scale):
    """Queries that give one edge this score, and a lure a better one.

    A third of them tell the keys apart by the last 64 columns alone.
    """
    columns = (
        torch.arange(keys.shape[1]) >= torch.where(turn % 3 == 1, keys.shape[1] - 64, 0)[..., None]
    )
    columns[..., _CONSTANT] = False

    def at(candidates):
        chosen = candidates.gather(1, turn % candidates.shape[1])
        key = keys[chosen] * columns * (chosen >= 0)[..., None]
        return key / (scale * key.square().sum(-1, keepdim=True).clamp(min=1))

    return score * (at(edges) + 1.25 * at(lures))


def edges_of(draws, first, end, page_size):
    """Places in [first, end): the last, the first, and those beside a page's or a tile's edge."""
    cuts = [
        x
        for size in (64, page_size, 32, 128)
        for x in ((end - 1) // size * size, (first // size + 1) * size)
    ]
    cuts += [2**power for power in range(8, end.bit_length())]
    cuts += [draws.python.randrange(first, end) // 64 * 64 for _ in range(4)]
    sides = [place for cut in cuts for place in (cut, cut - 1) if first <= place < end]
    return list(dict.fromkeys([end - 1, first, *sides]))
