"""Dense layers, the candidate source, and its consumers by gather and by mask."""

import pytest

from infercts.protocol import Condition
from suite.common.case import PLAIN
from suite.common.operation import check
from suite.common.properties import check_drawn, matches_the_oracle, property_test
from suite.indexer.case import ALL_LAYERS, AS_GIVEN, DENSE, TWO_LEVELS
from suite.indexer.case import IndexerCase as Case
from suite.indexer.operations import LAYER
from suite.indexer.pool import each_layout
from suite.naming import named

pytestmark = pytest.mark.indexer

# The interpreter's sizes keep context > pool entries > k.
SMALL = {"k": 6, "pool": 2}
DECODE = Case(requests=((1, 150), (1, 77), (1, 12)), layers=TWO_LEVELS, k=8, pool=4)
each_block = pytest.mark.parametrize("block", [128, 64])
each_way = named("gather", {"gather": True, "masked": False})
each_ratio = pytest.mark.parametrize("ratio", [1, 2])


def all_layers(new_tokens, contexts, **fields):
    contexts = [context if new else 0 for new, context in zip(new_tokens, contexts, strict=False)]
    requests = tuple(zip(new_tokens, contexts, strict=True))
    return Case(requests=requests, layers=ALL_LAYERS, **fields)


@each_block
@each_way
@named(
    "new_tokens",
    {"6x4": (6, 6, 6, 6), "2x3": (2, 2, 2), "padded": (2, 2, 2, 0), "ragged": (2, 1, 2)},
)
def test_decode(rig, new_tokens, gather, block):
    fields = {"block": block, "gather": gather, "off": AS_GIVEN}
    check(
        rig,
        LAYER,
        all_layers(new_tokens, (900, 333, 610, 1200), **fields),
        smaller=all_layers(new_tokens, (90, 33, 61, 135), **SMALL, **fields),
    )


@each_block
@pytest.mark.parametrize("consumers", ["joined", "cut", "masked"])
@named(
    "sizes",  # full, then small: new tokens, contexts, the chunks' first rows, the gather's cut
    {
        "sliced": (
            ((300, 500), (760, 500), (0, 300, 560), 128),
            ((9, 19), (76, 19), (0, 9, 19), 8),
        ),
        "batched": (
            ((200, 200, 120), (600, 450, 900), (0,), 128),
            ((10, 10, 9), (60, 45, 133), (0,), 6),
        ),
        "ragged": (
            ((150, 90, 200, 60), (900, 600, 450, 700), (0,), 128),
            ((11, 3, 10, 2), (133, 60, 45, 70), (0,), 6),
        ),
    },
)
def test_prefill(rig, sizes, consumers, block):
    def case(new_tokens, contexts, chunk_starts, cut, **fields):
        plan = {"gather": consumers != "masked", "gather_rows": cut if consumers == "cut" else None}
        return all_layers(
            new_tokens, contexts, block=block, chunk_starts=chunk_starts, **plan, **fields
        )

    check(rig, LAYER, case(*sizes[0]), smaller=case(*sizes[1], **SMALL))


@each_ratio
@named(
    "requests",
    {
        "no-tokens": ((0, 0),),
        "ends-around-k": ((1, 1), (1, 31), (1, 32), (1, 33), (1, 64), (1, 66)),
        "verify": ((3, 130), (3, 34)),
        "prefill-from-the-start": ((37, 37),),
        "long": ((1, 70_000), (1, 600)),
    },
)
def test_dense(rig, requests, ratio):
    check(rig, LAYER, Case(requests=requests, layers=DENSE).at_ratio(ratio))


@each_way
@pytest.mark.parametrize("pattern", ["exact", "negative", "ties"])
def test_pattern(rig, pattern, gather):
    check(rig, LAYER, DECODE.but(pattern=pattern, gather=gather))


@each_way
@pytest.mark.parametrize("pattern", ["noise", "negative"])
@named("magnitude", {"tiny": -60, "huge": 60})
def test_logits_beyond_any_finite_mark(rig, magnitude, pattern, gather):
    """Kernels force and mask with constants, and compare in narrow types."""
    check(rig, LAYER, DECODE.but(pattern=pattern, magnitude=magnitude, gather=gather))


@each_way
@named(
    "case",
    {
        "no-row-sees-an-entry": DECODE.but(requests=((1, 1), (1, 1))).at_ratio(2),
        "no-row-sees-over-k": DECODE.but(requests=((1, 8), (2, 5))),
        "prefill-of-under-k": DECODE.but(requests=((20, 20),), k=32),
    },
)
def test_step_with_nothing_to_choose(rig, case, gather):
    """A shortcut for it must still write every output. Its upper bounds are tight."""
    check(rig, LAYER, case.but(gather=gather, off=(Condition.PADDING,)))


@each_way
def test_second_source_replaces_the_candidates(rig, gather):
    check(rig, LAYER, DECODE.but(layers=TWO_LEVELS * 2, gather=gather))


@each_way
def test_requests_share_a_cached_prefix(rig, gather):
    requests = (1, 300), (9, 270), (9, 330)
    check(rig, LAYER, DECODE.but(requests=requests, shared_prefix=256, gather=gather))


@each_way
@each_layout
def test_layout(rig, layout, gather):
    check(rig, LAYER, DECODE.but(layout=layout, gather=gather).at_ratio(2))


@each_way
def test_contexts_around_the_pool(rig, gather):
    """Fewer blocks than the pool, as many, and more; the last one whole, or of one entry."""
    requests = (1, 1), (1, 8), (1, 9), (1, 24), (1, 25), (1, 32), (1, 33), (1, 41)
    check(rig, LAYER, DECODE.but(requests=requests, gather=gather))


@each_way
@each_ratio
def test_candidates_in_any_order_among_unusable_ids(rig, ratio, gather):
    case = DECODE.but(requests=((2, 150), (1, 77), (3, 20)), pool=8, layers=(("consumer", ratio),))
    check(rig, LAYER, case.but(gather=gather))


@each_way
def test_few_candidates_in_the_models_pool(rig, gather):
    case = Case(requests=((4, 700), (4, 300)), layers=(("consumer", 1),), k=512, pool=2048)
    check(rig, LAYER, case.but(gather=gather))


@each_way
def test_consumers_read_caches_of_their_own(rig, gather):
    """Gather lists hold slots, not addresses."""
    layers = (*TWO_LEVELS, ("consumer", 1))
    check(rig, LAYER, DECODE.but(layers=layers, own_caches=True, gather=gather))


@pytest.mark.parametrize("candidate_block", [4, 16, 32])
def test_candidate_block(rig, candidate_block):
    case = DECODE.but(requests=((1, 330), (1, 77), (1, 12)), candidate_block=candidate_block)
    check(rig, LAYER, case.but(gather=True))


def test_one_step_gathers_some_chunks_and_masks_others(rig):
    requests = (1, 100), (9, 60), (10, 20), (9, 70)
    check(rig, LAYER, DECODE.but(requests=requests, chunk_starts=(1, 5, 10, 20)))


@named("budget", {"one-row": 1, "cuts-requests": 1200, "joins-requests": 6000})
def test_logits_budget(rig, budget):
    check(rig, LAYER, DECODE.but(requests=((9, 50), (9, 70), (9, 9)), logits_budget=budget))


@named(
    "requests",
    {
        "decode": ((1, 66_000), (1, 16_385), (1, 700)),
        "verify": ((2, 50_000), (2, 20_001)),
        "prefill": ((24, 25_000), (40, 17_000)),
    },
)
def test_model_sizes(rig, requests):
    """The planner's own choice between gather and mask."""
    case = Case(requests=requests, layers=TWO_LEVELS, k=512, pool=2048)
    check(rig, LAYER, case.but(off=(Condition.EMPTY_REQUESTS,)))


def test_block_ids_past_16_bits(rig):
    case = Case(requests=((1, 280_000),), layers=TWO_LEVELS, k=512, pool=2048, candidate_block=4)
    check(rig, LAYER, case.but(off=(Condition.EMPTY_REQUESTS,)))


@each_way
@named(
    "case",
    {
        "plain": DECODE.but(off=PLAIN),
        "odd-strides": DECODE.but(also=(Condition.ODD_STRIDES,)),
        "full-pages-and-no-spare-column": DECODE.but(
            requests=((1, 64), (1, 128)), block=64, pool=32, off=PLAIN
        ),
        "reuse": DECODE.but(also=(Condition.REUSE,)),
        "slots-past-24-bits": DECODE.but(first_page=2**18 + 1),
        "out-at-huge-offsets": DECODE.but(far="out", off=AS_GIVEN),
    },
)
def test_serving(rig, case, gather):
    check(rig, LAYER, case.but(gather=gather))


@pytest.mark.parametrize("draw", range(16))
def test_seeded(rig, draw):
    check_drawn(rig, LAYER, long=draw >= 12)


test_any_step_selects_its_best = property_test(matches_the_oracle(LAYER))
