"""The fused writers, K store and Q quantisation: their inputs, their right bytes, their trial."""

from functools import cache
from typing import Literal

import torch

from infercts import IndexerQueries, PageLayout
from infercts.harness.cases.checks import Mismatch, assert_within
from infercts.protocol import Condition
from reference import indexer
from reference.rounding import FP32_STEP
from suite.batching import assign_pages, locate_positions, padding_rows, seat_requests
from suite.drawing import Draws, ServingCase, draw_serving, inside, outside
from suite.indexer.checks import assert_bytes, bits_that_count
from suite.indexer.pool import BLOCKS, Pool, pack_pages, unwritten_entries, usual_layout

MODEL_HEADS, HEAD_SIZES = 32, (128, 64)
_MOST_INTERPRETED_VECTORS = 1200
_OTHER_DTYPE = {torch.float32: torch.bfloat16, torch.bfloat16: torch.float32}


class WriterCase(ServingCase, frozen=True, kw_only=True):
    requests: tuple[tuple[int, int], ...]  # (new tokens, tokens with those included)
    heads: int = MODEL_HEADS
    rotary: int = 64
    sizes: tuple[int, int] = (-3, 3)  # the vectors' magnitudes, as powers of two
    zeros: bool = False  # whether some groups, and some whole vectors, are zero
    small_dtype: Literal["float32", "bfloat16"] = "float32"  # of the table
    other_weights: bool = False  # whether the weights have the other of those types
    head_size: int | None = None
    far: Literal["input", "output", "table"] = "output"  # what reaches huge offsets
    # For the K store alone.
    ratio: int = 1
    eps: float = 1e-6
    dropped: tuple[int, ...] = ()  # requests whose rows have negative slots, like padding
    layout: str | None = None
    block: int | None = None
    first_page: int = 0

    @property
    def positions(self):
        return torch.cat([torch.arange(end - new, end) for new, end in self.requests])

    def settled(self, rig, scope):
        return self.but(
            head_size=self.head_size or inside(HEAD_SIZES, scope.head_sizes)[0],
            layout=self.layout or usual_layout(rig, scope),
            block=self.block or inside(BLOCKS, scope.page_sizes)[0],
        )

    def outside(self, scope):
        features = [self.layout, *(condition.value for condition in self.also)]
        features += ["compression"] * (self.ratio > 1) + ["padding"] * bool(self.dropped)
        features += ["other-head-counts"] * (self.heads != MODEL_HEADS)
        return outside(scope, features, head_sizes=self.head_size, page_sizes=self.block)


# Across each power of two from 2^17, with a table of the smaller type.
FAR_POSITIONS = WriterCase(
    requests=tuple((2, 2**power + 1) for power in range(17, 21)), small_dtype="bfloat16"
)


def draw_writer_case(choose, scope, layout=None):
    """`choose` picks from a list, whose simplest option comes first."""
    new_tokens = [choose([1, 2, 3, 7, 8, 9]) for _ in range(choose([1, 2, 3]))]
    return WriterCase(
        requests=tuple((new, new + choose([0, 1, 30, 61, 62, 127, 250])) for new in new_tokens),
        heads=MODEL_HEADS if "other-head-counts" in scope.without else choose([32, 16, 64, 3]),
        sizes=choose([(-3, 3), (-14, -8), (5, 30)]),
        zeros=choose([False, True]),
        small_dtype=choose(["float32", "bfloat16"]),
        head_size=choose(inside(HEAD_SIZES, scope.head_sizes)),
        ratio=1 if "compression" in scope.without else choose([1, 2]),
        eps=choose([1e-6, 1e-5, 0.01]),
        layout=layout,
        block=choose(inside(BLOCKS, scope.page_sizes)),
        **draw_serving(choose, scope),
        other_weights=choose([False, True]),
    )


class Vectors:
    """bf16 vectors, one for each position or for each of its heads, and their right MXFP4 bytes.

    Where fp32's freedom could change a byte, the vector is drawn again. So bytes can be exact.
    """

    def __init__(self, case, seed, *, are_keys):
        self.case, self.seed, self._draws = case, seed, Draws(seed)
        small, positions = getattr(torch, case.small_dtype), case.positions
        heads = 1 if are_keys else case.heads
        weighing = _OTHER_DTYPE[small] if case.other_weights else small
        self.norm = self._draws.normal(case.head_size).to(weighing) if are_keys else None
        self.weights = self._draws.normal(len(positions), heads).to(weighing)
        turned_at = positions - positions % case.ratio if are_keys else positions
        self._used_rows, row = turned_at.unique(return_inverse=True)
        self._table = self._draws.normal(len(self._used_rows), case.rotary).to(small)
        cos_sin = self._table[row].double().repeat_interleave(heads, 0)

        x = self._draw(len(cos_sin))
        values, scales, decided = self._bytes(x, cos_sin)
        while not decided.all():
            again = ~decided
            x[again] = self._draw(int(again.sum()))
            values[again], scales[again], decided[again] = self._bytes(x[again], cos_sin[again])
        shape = (len(positions),) if are_keys else (len(positions), heads)
        self.x, self.values, self.scales = (t.view(*shape, t.shape[1]) for t in (x, values, scales))

    def _draw(self, count):
        draws, groups = self._draws, self.case.head_size // 32
        x = draws.normal(count, groups, 32) * draws.uniform(-2, 2, count, groups, 1).exp2()
        x *= draws.uniform(*self.case.sizes, count, 1, 1).exp2()
        if self.case.zeros:
            x *= (draws.uniform(0, 1, count, groups, 1) > 0.3) * (draws.normal(count, 1, 1) > -1)
        return x.flatten(1).bfloat16()

    def _bytes(self, x, cos_sin):
        before = x.double(), x.double()
        if self.norm is not None:
            before = indexer.normalized(x.double(), self.norm.double(), self.case.eps)
        return indexer.quantized(indexer.rotated(before, cos_sin))

    def place_table(self, stage, name="cos_sin"):
        """Rows that no token is turned by are blank."""
        rows = max(16, *(end for _, end in self.case.requests))
        table = stage.blank((rows, self.case.rotary), self._table.dtype)
        table[self._used_rows] = self._table
        return stage.input(name, table, far=self.case.far == "table")


def token_of(case, row):
    for request, (new, end) in enumerate(case.requests):
        if row < new:
            return f"request {request}, position {end - new + row}"
        row -= new
    return "a padding row"


class StoreStep:
    def __init__(self, stage, keys, backend):
        self._stage, self._keys, self._backend, case = stage, keys, backend, keys.case
        draws, entries = Draws(keys.seed + 1), case.block // case.ratio
        self.layout = PageLayout(case.layout, case.heads)
        seats = seat_requests(stage, len(case.requests))
        requests = [(0, 0) if seat is None else case.requests[seat] for seat in seats]
        spans = [range(end - new, end) for new, end in requests]
        table, pages = assign_pages(stage, draws, spans, case.block)
        places = [locate_positions(*pair, case.block) for pair in zip(table, spans, strict=True)]
        page, offset = (torch.cat(parts) for parts in zip(*places, strict=True))
        entry = offset // case.ratio

        owner = torch.tensor([n for n, (new, _) in enumerate(case.requests) for _ in range(new)])
        dropped = torch.isin(owner, torch.tensor(case.dropped)) & (Condition.PADDING in stage)
        stored = ~dropped & ((case.positions + 1) % case.ratio == 0)
        before = unwritten_entries(stage, keys.seed, pages, entries, case.head_size)
        after, counting = [x.clone() for x in before], [torch.full_like(x, 255) for x in before]
        written = (keys.values, keys.scales, *bits_that_count(keys.values, keys.scales))
        for whole, rows in zip((*after, *counting), written, strict=True):
            whole[page[stored], entry[stored]] = rows[stored]
        before, self._want, self._counting = (
            pack_pages(backend, stage.device, *parts, self.layout)
            for parts in (before, after, counting)
        )
        self._pool = Pool(
            stage,
            [before],
            far=case.far == "output",
            first_page=case.first_page,
            writable=True,
            beside=before[0].numel() // 2,
        )

        idle = torch.arange(padding_rows(stage, draws))
        slots = ((page + self._pool.first_page) * entries + entry).masked_fill(dropped, -1)
        k = torch.cat([keys.x, stage.blank((len(idle), case.head_size), keys.x.dtype)])
        indices = {
            "positions": torch.cat([case.positions, 3 * idle + 1]),  # the padding's are stale
            "slot_mapping": torch.cat([slots, -1 - idle // 2]),
        }
        self._inputs = {name: stage.input(name, values) for name, values in indices.items()}
        self._inputs["k"] = stage.input("k", k, far=case.far == "input")
        self._inputs["cos_sin"] = keys.place_table(stage)
        self._inputs["norm_weight"] = stage.input("norm_weight", keys.norm)
        all_padding = {"slot_mapping": torch.full((len(k),), -1)}  # as engines capture
        self.earlier = all_padding if Condition.PADDING in stage else indices

    def launch(self, _):
        given, case = self._inputs, self._keys.case
        self._backend.indexer_k_store(
            given["k"], given["positions"], given["cos_sin"], given["norm_weight"], case.eps,
            self._pool.caches[0], self.layout, given["slot_mapping"], case.ratio,
        )  # fmt: skip

    def check(self, _):
        (cache,), stray_bytes = self._pool.read()
        if stray_bytes:
            raise Mismatch(f"{stray_bytes} bytes between the cache's pages were overwritten")
        value_bytes = cache.shape[1] * self._keys.case.head_size // 2

        def locate(index):
            return f"page, byte; among the {'values' if index[1] < value_bytes else 'scales'}"

        flat = (pages.flatten(1) for pages in (cache, self._want, self._counting))
        assert_bytes("cache", *flat, locate)


class QueryStep:
    def __init__(self, stage, queries, backend):
        self._stage, self._queries, self._backend, case = stage, queries, backend, queries.case
        self._weight_scale = (case.head_size * case.heads) ** -0.5
        self._inputs = (
            stage.input("q", queries.x, far=case.far == "input"),
            stage.input("positions", case.positions),
            queries.place_table(stage),
            stage.input("weights", queries.weights),
        )
        self.out = IndexerQueries(
            # Complements, so that a byte left unwritten cannot be right by chance.
            values=stage.input("values", ~queries.values, case.far == "output", writable=True),
            scales=stage.input("scales", ~queries.scales, writable=True),
            weights=stage.output("scaled weights", queries.weights.shape, torch.float32),
        )
        self.earlier = {}

    def launch(self, _):
        return self._backend.indexer_q_quantize(*self._inputs, self._weight_scale, self.out)

    def check(self, returned):
        """An operation that must allocate its outputs returns them."""
        queries = self._queries
        if isinstance(returned, IndexerQueries):
            got = [x.cpu() for x in (returned.values, returned.scales, returned.weights)]
        else:
            got = [self._stage.read(name) for name in ("values", "scales", "scaled weights")]
        value_bits, scale_bits = bits_that_count(queries.values, queries.scales)

        def locate(index):
            return f"{token_of(queries.case, index[0])}, head {index[1]}"

        assert_bytes("scales", got[1], queries.scales, scale_bits, locate)
        assert_bytes("values", got[0], queries.values, value_bits, locate)
        want = queries.weights.double() * self._weight_scale
        # The scale may come as two factors, each rounded to fp32.
        return assert_within("weights", got[2], want, 2 * FP32_STEP * want.abs(), locate)


def _check(rig, case, operation, step_type):
    scope, are_keys = rig.scope(operation), step_type is StoreStep
    case = case.settled(rig, scope)
    rig.require_in_scope(case.outside(scope))
    vectors = cache(lambda: Vectors(case, rig.seed + case.seed, are_keys=are_keys))

    def attempt(stage):
        step = step_type(stage, vectors(), rig.backend)
        return stage.run(step.launch, step.check, earlier=step.earlier)

    count = sum(new for new, _ in case.requests) * (1 if are_keys else case.heads)
    rig.trial(case, attempt, case.conditions, large=count > _MOST_INTERPRETED_VECTORS)


def check_k_store(rig, case):
    _check(rig, case, "indexer_k_store", StoreStep)


def check_q_quantize(rig, case):
    _check(rig, case, "indexer_q_quantize", QueryStep)
