"""Sparse attention: an indexer scores the keys, and a mask hides all but the best."""

from infercts.memory.context import indexer_bytes
from infercts.memory.graph.attention import HALF, MaskMaker, causal_mask
from infercts.memory.graph.nodes import Tensor
from infercts.memory.graph.step import Step
from infercts.memory.units import FLOAT


def best_keys(step: Step, queried: Tensor, x: Tensor, cache: Tensor, cells: int) -> Tensor:
    """DeepSeek's lightning indexer, whose kernel adds up its heads' scores."""
    shape = step.shape
    heads = shape.count("attention.indexer.head_count")
    size = step.floats(heads * shape.indexer_key)
    weight = step.weights.get("indexer.attn_q_b")
    q = step.weighted(size, weight, step.tokens, queried) if weight else step.op(size, queried)
    q = step.op(size, step.rope(q.view()).view())
    visible = step.shared_input(f"indexer mask {cells}", HALF * cells * step.tokens)
    shares = step.op(step.floats(heads), x)
    if shape.architecture == "deepseek41" and not step.context.flash_attention:
        q = step.op(step.floats(heads * cells), step.op(step.floats(heads * cells), q).view())
    scores = step.op(step.floats(cells), q, cache, shares, visible)
    best = step.op(step.floats(min(cells, shape.count("attention.indexer.top_k"))), scores)
    return step.op(best.size, best)


def narrowed(step: Step, mask: Tensor, best: Tensor) -> Tensor:
    zeros, hidden = step.op(best.size), step.op(mask.size, mask)
    step.op(0, zeros, best, hidden)
    return step.op(mask.size, hidden.view(), mask)


def sparse_mask(step: Step, x: Tensor) -> MaskMaker | None:
    """None where the layer attends to every key. These graphs are outlines, which err high."""
    shape, context, layer = step.shape, step.context, step.layer
    cache = Tensor(indexer_bytes(shape, context), (), step.cache_device)
    if shape.architecture == "minimax-m3":
        is_sparse = layer.indexed and context.flash_attention and context.streams == context.slots
        return (lambda: _mask_by_blocks(step, x, cache)) if is_sparse else None
    if layer.indexed:
        cells = context.cells
        if pool := shape.count("attention.indexer.kpool"):
            cache, cells = _pooled(step, cache, pool)
        step.best_keys = best_keys(step, x, x, cache, cells)
    best = step.best_keys  # a layer with no indexer takes the last one's choice
    return (lambda: narrowed(step, causal_mask(step), best)) if best else None


def _pooled(step: Step, cache: Tensor, pool: int) -> tuple[Tensor, int]:
    """Every slot is assumed to fill its stream, so unified slots multiply the pools."""
    pools = step.context.cells // pool * step.context.slots
    size = FLOAT * step.shape.indexer_key * pools
    keys, gates = (step.op(size * pool, step.op(size * pool, cache)) for _ in "kg")
    visible = step.shared_input("pool mask", step.floats(pools))
    return step.op(size, keys, gates, visible), pools


def _mask_by_blocks(step: Step, x: Tensor, cache: Tensor) -> Tensor:
    """minimax-m3 scores every key for each of its indexer's heads, which get a mask each."""
    cells, heads = step.context.cells, step.shape.count("attention.indexer.head_count")
    inputs = [step.shared_input(name, step.floats(cells)) for name in ("places", "wide mask")]
    size = step.floats(heads * cells) // step.context.streams  # it takes one stream at a time
    keys = step.op(FLOAT * step.shape.indexer_key * cells, cache)
    scores = step.op(size, keys, x, *inputs)
    return step.op(size // 2, step.op(size, scores), scores, causal_mask(step))
