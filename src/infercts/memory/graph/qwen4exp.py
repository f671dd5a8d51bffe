"""What qwen4exp adds: parallel residual streams, an n-gram layer, and an indexer."""

from collections.abc import Callable

from infercts.memory.context import indexer_bytes
from infercts.memory.graph.attention import causal_mask
from infercts.memory.graph.nodes import Tensor
from infercts.memory.graph.recurrent import gathered, with_history
from infercts.memory.graph.step import INDEX, LONG_INDEX, Step
from infercts.memory.units import FLOAT, round_up

_POOL_STEP = 64


def mix_streams(step: Step, streams: Tensor, prefix: str) -> tuple[Tensor, Tensor]:
    """One input for a block, and the normed streams that will weigh its output."""
    rows = step.tokens * step.shape.streams
    normed = step.scaled(step.elementwise(streams), step.weight(f"{prefix}_norm"), rows).view()
    gate = step.linear(f"{prefix}_up", step.elementwise(step.linear(f"{prefix}_down", normed)))
    return step.op(streams.size // step.shape.streams, normed.view(), gate.view()), normed


def add_to_streams(step: Step, streams: Tensor, y: Tensor, shares: Tensor) -> Tensor:
    return step.op(streams.size, y, streams, step.elementwise(shares))


def ngram_layer(step: Step, streams: Tensor, embedded: Tensor) -> Tensor:
    size, rows = streams.size, step.tokens * step.shape.streams

    def normed(x: Tensor, name: str) -> Tensor:
        return step.scaled(step.elementwise(x.view()), step.weight(name), rows)

    with step.hoisted():
        history = gathered(step, step.shape.ngram_state)
    value = step.op(size, step.linear("ple_value", embedded).view())
    key = normed(step.linear("ple_key", embedded), "ple_norm_key")
    match = step.elementwise(key, normed(streams, "ple_norm_query"))
    gated = step.elementwise(value, step.op(step.floats(step.shape.streams), match))
    joined = with_history(step, history, normed(gated, "ple_norm_conv"), size)
    total = None
    for _ in range(min(step.shape.count("ple.conv_kernel"), 16)):
        shifted = step.op(size, joined.view())
        tap = step.op(size // step.tokens, step.weight("ple_conv1d").view())
        term = step.elementwise(shifted, tap.view())
        total = step.elementwise(total, term) if total else term
    convolved = step.op(size, total or joined).view()
    return step.elementwise(streams, step.elementwise(gated, convolved))


def indexed_mask(step: Step, x: Tensor) -> Callable[[], Tensor]:
    """Scores every pool of cells for every token. The mask itself is made when it is needed."""
    shape, context = step.shape, step.context
    ratio = shape.required("attention.compress_ratios")
    # Every slot is assumed to fill its stream, so unified slots multiply the pools.
    filled = context.cells // ratio * context.slots
    pools = round_up(filled + 1, _POOL_STEP)
    cells = step.shared_input("pool cells", INDEX * pools)
    members = step.shared_input("pool members", INDEX * ratio * pools)
    visible = step.shared_input("pool mask", step.floats(pools))
    tail = step.shared_input("pool tail", step.floats(ratio - 1))

    cache = _store_keys(step, x, ratio, filled)
    keys = step.op(FLOAT * shape.indexer_key * pools, cache.view(), cells)
    heads = shape.required("attention.indexer.head_count")
    q = step.rope(step.norm("indexer.q_norm", step.linear("indexer.q_proj", x).view(), heads=heads))
    products = step.elementwise(step.op(step.floats(heads * pools), keys, q).view())
    scores = step.elementwise(step.op(step.floats(pools), products), visible)
    best = step.op(
        step.floats(min(pools, shape.required("attention.indexer.top_k") // ratio)), scores
    )
    in_pools = step.op(best.size * ratio, members, best)
    chosen = step.op(in_pools.size + tail.size, in_pools, tail)
    step.settle()

    def mask() -> Tensor:
        causal, count = causal_mask(step), chosen.size // step.floats(1)
        element = causal.size // (context.cells * step.tokens)
        zeros = step.op(element * count * step.tokens, step.constant(element * count))
        # A choice that is not visible is sent to a spare column of its own.
        as_floats = step.op(chosen.size, chosen)
        live_pools = step.op(in_pools.size, step.elementwise(step.op(best.size, scores, best)))
        live = step.op(chosen.size, live_pools, step.op(tail.size, tail))
        spare = step.op(chosen.size, step.elementwise(live))
        columns = step.elementwise(
            step.elementwise(step.elementwise(as_floats, spare), live), spare
        )
        columns = step.op(chosen.size, columns)
        hidden = step.constant(element * (context.cells + count))
        scattered = step.op(hidden.size * step.tokens, hidden)
        step.op(0, zeros, columns, scattered)
        return step.op(causal.size, scattered, causal)

    return mask


def _store_keys(step: Step, x: Tensor, ratio: int, pools: int) -> Tensor:
    """Caches the new raw keys, then the mean of each pool's. Returns the cache."""
    key = FLOAT * step.shape.indexer_key
    cache = Tensor(indexer_bytes(step.shape, step.context), (), step.cache_device)
    raw = step.linear("indexer.k_proj", x)
    packed = step.op(2 * raw.size, raw, step.constant(raw.size))
    step.store(cache, packed, step.shared_input("indexer cells", LONG_INDEX * step.tokens))
    members = step.shared_input("new pool members", INDEX * ratio * pools)
    rows = step.op(key * ratio * pools, cache.view(), members.view())
    means = step.norm("indexer.k_norm", step.op(key * pools, rows), heads=pools)
    positions = step.shared_input("new pool positions", 4 * INDEX * pools)
    means = step.elementwise(means.view(), positions)
    step.store(cache, means, step.shared_input("new pool cells", LONG_INDEX * pools))
    return cache
