"""What DeepSeek V4 adds: residual streams, and attention over a window and a compressed cache."""

from collections.abc import Callable

from infercts.memory.context import OVERLAPPING_RATIO, cache_bytes, compressed_cells
from infercts.memory.graph.attention import HALF, Keys, attend, causal_mask, rotated, store_keys
from infercts.memory.graph.indexers import best_keys, narrowed
from infercts.memory.graph.nodes import Tensor
from infercts.memory.graph.step import Step
from infercts.memory.units import FLOAT, bytes_of


def through_streams(
    step: Step, streams: Tensor, part: str, work: Callable[[Tensor], Tensor]
) -> Tensor:
    """Mixes the streams into one input for attention or the feed-forward, and adds its result."""
    x, mixes = mixed(step, streams, f"hc_{part}_fn")
    count = step.shape.streams

    def shares() -> list[Tensor]:
        return [step.op(step.floats(width), mixes) for width in (count, count * count)]

    early = shares() if part == "ffn" else None
    y = work(step.norm(f"{part}_norm", x))
    return step.op(streams.size, y, streams, *(early or shares()))


def mixed(step: Step, streams: Tensor, weight: str) -> tuple[Tensor, Tensor]:
    normed = step.bare_norm(streams.view())
    mixes = step.linear(weight, normed) if weight in step.weights else normed
    shares = step.op(step.floats(step.shape.streams), mixes)
    return step.op(streams.size // step.shape.streams, streams, shares), mixes


def compressed_attention(step: Step, x: Tensor) -> Tensor:
    layer = step.layer
    for name in ("attn", "indexer"):
        if layer.compression and f"{name}_compressor_kv" in step.weights:
            _compress(step, x, f"{name}_compressor")
    narrow = step.norm("attn_q_a_norm", step.linear("attn_q_a", x))
    q = rotated(step, step.rope(step.bare_norm(step.linear("attn_q_b", narrow).view())), "k")
    k = step.rope(step.norm("attn_kv_a_norm", step.linear("attn_kv", x)).view())
    store_keys(step, rotated(step, k, "k"), None)
    out = _attend_both(step, q, narrow, x) if layer.compression else attend(step, q)
    out = step.rope(rotated(step, out.view(), "k").view())
    grouped = step.weight("attn_output_a")
    size = step.floats(step.weight("attn_output_b").shape[0])
    out = step.weighted(size, grouped, step.tokens, out.view())
    return step.linear("attn_output_b", step.op(size, out.view()))


def _attend_both(step: Step, q: Tensor, narrow: Tensor, x: Tensor) -> Tensor:
    """The window's keys and the compressed ones are copied side by side, and so are the masks."""
    layer, context = step.layer, step.context
    cells, element = compressed_cells(context, layer), HALF if context.flash_attention else FLOAT

    def cache(width: int) -> Tensor:
        size = bytes_of(context.cache_k, cells * context.streams * width)
        return Tensor(size, (), step.cache_device)

    def make_mask() -> Tensor:
        window = causal_mask(step)
        mask = step.shared_input(f"mask of {layer.compression}", element * cells * step.tokens)
        if "indexer.proj" in step.weights:
            step.best_keys = best_keys(step, narrow, x, cache(step.shape.indexer_key), cells)
        if step.shape.count("attention.indexer.candidate_block_size"):
            step.op(0, step.shared_input("candidates", step.floats(cells)))
        if layer.compression <= OVERLAPPING_RATIO and step.best_keys:
            mask = narrowed(step, mask, step.best_keys)
        return step.op(window.size + mask.size, window, mask)

    recent = Tensor(cache_bytes(step.shape, context, layer)[0], (), step.cache_device)
    older = cache(layer.key)
    if step.shape.architecture == "deepseek41":  # whose rows hold the indexer's keys too
        older = step.op(older.size, older)
    both = step.op(recent.size + older.size, recent, older)
    keys = Keys(both, both, context.window_cells + cells, (context.cache_k,) * 2)
    return attend(step, q, make_mask, keys)


def _compress(step: Step, x: Tensor, prefix: str) -> None:
    """Each new cell is a mean of its tokens' keys, weighted by their scores."""
    ratio, slots = step.layer.compression, step.context.slots
    overlap = 2 if ratio == OVERLAPPING_RATIO else 1
    row = FLOAT * step.width(f"{prefix}_kv")
    waiting, cells = overlap * ratio * slots, step.tokens // ratio + slots
    state = Tensor(row * waiting, (), step.cache_device)

    def by_cell(name: str) -> tuple[Tensor, Tensor]:
        new = step.linear(name, x)
        if name.endswith("gate"):  # each place in a cell has a bias
            new = step.elementwise(new, step.op(new.size))
        rows = step.op(state.size + new.size, state, new)
        if overlap > 1:  # with a row of zeros, for a cell that has none before it
            rows = step.op(rows.size + row, rows)
        rows = step.op(row * overlap * ratio * cells, rows)
        if overlap > 1:
            halves = [step.op(rows.size // 4, rows.view()) for _ in range(2)]
            rows = step.op(rows.size // 2, *halves)
        return step.op(rows.size, rows.view()), new

    names = [name for name in (f"{prefix}_kv", f"{prefix}_gate") if name in step.weights]
    parts, projections = zip(*map(by_cell, names), strict=True)
    means = step.op(row // overlap * cells, step.elementwise(*parts))
    step.store(state, step.op(means.size, means.view()))
    for new in projections:
        step.store(state, step.op(min(new.size, state.size), new))
