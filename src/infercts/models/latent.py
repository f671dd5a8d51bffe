"""The parts of a layer of latent attention, as DeepSeek V2 to V4.1 have it, and of its indexer."""

import math
from collections.abc import Iterator

from infercts.models import needs
from infercts.models.attention import head_counts, rope_settings
from infercts.models.block import Block
from infercts.models.fields import Size
from infercts.models.shapes import Attention, Indexer, Latent, Linear, Part, Rope

_RANK, _ROTARY = 512, 64  # of the keys that the contracts take
_INDEXER_RATIOS, _INDEXER_HEAD_SIZES = (1, 2), (64, 128)
_MOST_INDEXER_HEADS, _MOST_CHOSEN = 64, 2048
_UNINDEXED_RATIO = 128  # a layer that compresses this much reads all of its entries


def expanded(block: Block) -> Iterator[Part]:
    """A prefill expands the latent keys into heads, and attends to those."""
    core, rank = _expanded_heads(block), block.fields.required("kv_lora_rank")
    n = core.heads[0] * (sum(core.head_size) - block.fields.size("qk_rope_head_dim"))
    yield from block.linear("kv-up", rank, {"self_attn.kv_b_proj": n})
    yield core


def _expanded_heads(block: Block) -> Attention:
    fields, rope = block.fields, rope_settings(block)
    fields.skip("num_key_value_heads", "head_dim", "qk_head_dim", "rope_theta")
    size = fields.required("qk_nope_head_dim") + fields.size("qk_rope_head_dim")
    sizes, heads = (size, fields.size("v_head_dim") or size), fields.required("num_attention_heads")
    # Where other models lengthen the table's vectors, these scale the scores.
    is_yarn = "yarn" in rope.text("rope_type", "type")
    stretch = max(rope.factor("factor"), 1) if is_yarn else 1
    factor = 1 + 0.1 * rope.factor("mscale_all_dim") * math.log(stretch)
    return Attention(
        name="expanded",
        heads=head_counts(block, heads, heads, sizes),
        head_size=sizes,
        scale=None if factor == 1 else size**-0.5 * factor**2,
        expanded=True,
    )


def latent(block: Block) -> Iterator[Part]:
    """A decode folds the up-projection of the keys into the queries."""
    fields, whole = block.fields, _expanded_heads(block)
    heads, (size, v_size) = whole.heads[0], whole.head_size
    rank, rotary = fields.required("kv_lora_rank"), fields.size("qk_rope_head_dim")
    q_rank, bias = fields.size("q_lora_rank"), fields.flag("attention_bias")
    down = {"self_attn.kv_a_proj_with_mqa": rank + rotary}
    if q_rank:
        down = {"self_attn.q_a_proj": q_rank} | down
    yield from block.linear("down", block.hidden, down, bias)
    if q_rank:
        yield from block.norm("q-norm", q_rank)
    q_up = "self_attn.q_b_proj" if q_rank else "self_attn.q_proj"
    yield from block.linear("q-up", q_rank or block.hidden, {q_up: heads * size})
    yield from block.norm("kv-norm", rank)
    interleaved = fields.flag("rope_interleave")
    if rotary:  # engines hand the kernel the rotary columns alone
        yield Rope(heads=(heads, 1), head_size=rotary, columns=rotary, interleaved=interleaved)
    if k := fields.size("index_topk"):
        yield from _indexer(block, q_rank or block.hidden)
    yield Linear(name="absorb-keys", n=rank, k=size - rotary, batch=heads)
    if rank == _RANK and rotary in (0, _ROTARY):
        # SM12.0 keeps a sparse layer's cache in `v32` whatever the engine is told.
        formats = ("plain", "v32") if k and rotary else ("plain",)
        scale = whole.scale or size**-0.5
        name, key_size = "sparse" if k else "latent", rank + rotary
        yield Latent(
            name=name, heads=heads, key_size=key_size, scale=scale, formats=formats, k=k or None
        )
    else:
        block.untested.append(needs.LATENT)
    yield Linear(name="absorb-values", n=v_size, k=rank, batch=heads)
    yield from block.linear("out", heads * v_size, {"self_attn.o_proj": block.hidden}, bias)


def _indexer_sizes(block: Block) -> tuple[int, int, int, bool]:
    """Its heads, their size, its k, and whether the indexer's contract covers those."""
    names = "index_n_heads", "index_head_dim", "index_topk"
    heads, size, k = map(block.fields.required, names)
    # Some layers may reuse an earlier layer's choice, and so run fewer kernels.
    block.fields.skip("indexer_types", "index_topk_freq", "index_topk_pattern")
    block.fields.skip("index_skip_topk_offset", "index_share_for_mtp_iteration")
    fits = size in _INDEXER_HEAD_SIZES and heads <= _MOST_INDEXER_HEADS and k <= _MOST_CHOSEN
    if not fits:
        block.untested.append(f"its indexer, which chooses {k} entries by {heads} heads of {size}")
    return heads, size, k, fits


def _indexer(block: Block, q_rank: int) -> Iterator[Part]:
    heads, size, k, fits = _indexer_sizes(block)
    yield from block.linear("index-q", q_rank, {"self_attn.indexer.wq_b": heads * size})
    yield Linear(name="index-k", n=size + heads, k=block.hidden)  # with the heads' weights
    in_pairs = block.fields.flag("indexer_rope_interleave")
    if fits:
        yield Indexer(
            heads=heads,
            head_size=size,
            k=k,
            ratios=(1,),
            caches=("fp8",),
            rotary="first-pairs" if in_pairs else "first-halves",
        )


def compressed(block: Block, ratio: int) -> Iterator[Part]:
    """V4's layer, which reads a window and, unless `ratio` is 0, entries of that many tokens."""
    fields, all_heads = block.fields, block.fields.required("num_attention_heads")
    fields.skip("num_key_value_heads", "rope_theta", "compress_rope_theta", "rope_interleave")
    for settings in fields, rope_settings(block):
        settings.skip("partial_rotary_factor")
    size, q_rank, rotary = map(fields.required, ("head_dim", "q_lora_rank", "qk_rope_head_dim"))
    heads = head_counts(block, all_heads, 1, (size, size))[0]
    down = {"attn.wq_a": q_rank, "attn.wkv": size}
    yield from block.linear("down", block.hidden, down, fields.flag("attention_bias"))
    yield from block.norm("q-norm", q_rank)
    yield from block.linear("q-up", q_rank, {"attn.wq_b": heads * size})
    yield from block.norm("head-norm", size, heads)
    yield from block.norm("kv-norm", size)
    turned = {"head_size": size, "columns": rotary, "offset": size - rotary}
    yield Rope(name="rope", heads=(heads, 1), interleaved=True, inverse=False, **turned)
    k = None
    if ratio:
        block.untested.append(needs.COMPRESSOR)
        k = -(-block.max_len // ratio)
    if 0 < ratio < _UNINDEXED_RATIO:
        k = fields.required("index_topk")
        yield from _compressed_indexer(block, q_rank, ratio)
    if size == _RANK:
        yield Latent(
            name=f"ratio{ratio}" if ratio else "window",
            heads=heads,
            key_size=size,
            scale=size**-0.5,
            formats=("v4",),
            window=fields.required("sliding_window"),
            k=k,
            ratio=ratio or 1,
            sinks=True,
        )
    else:
        block.untested.append(f"attention over keys of {size} columns that all heads share")
    yield Rope(name="rope-back", heads=(heads, 0), interleaved=True, inverse=True, **turned)
    groups, rank = fields.required("o_groups"), fields.required("o_lora_rank")
    block.untested.append("the batching of its output groups' projections; one group is tested")
    yield from block.linear("out-group", all_heads * size // groups, {"attn.wo_a": rank})
    width = block.share(groups, "output groups") * rank
    yield from block.linear("out", width, {"attn.wo_b": block.hidden})


def _compressed_indexer(block: Block, q_rank: int, ratio: int) -> Iterator[Part]:
    fields = block.fields
    heads, size, k, fits = _indexer_sizes(block)
    fields.skip("kv_source_layer_ids", "index_source_layer_ids", "candidate_source_layer_id")
    yield from block.linear("index-q", q_rank, {"attn.indexer.wq_b": heads * size})
    yield Linear(name="index-weights", n=heads, k=block.hidden)
    if ratio not in _INDEXER_RATIOS:
        block.untested.append(f"its indexer with entries of {ratio} tokens; single ones are tested")
    pool = fields.size("candidate_topk_blocks")
    if fits:
        yield Indexer(
            heads=heads,
            head_size=size,
            k=k,
            ratios=(ratio if ratio in _INDEXER_RATIOS else 1,),
            caches=("mxfp4", "fp8"),
            candidates=(pool, fields.required("candidate_block_size")) if pool else None,
        )


def compression_of(block: Block, layer_type: str) -> int:
    rates = block.fields.get(dict[str, Size], "compress_rates") or {}
    ratios = block.fields.sizes("compress_ratios")
    return ratios[block.number] if block.number < len(ratios) else int(rates.get(layer_type, 0))
