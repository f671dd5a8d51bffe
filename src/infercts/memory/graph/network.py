"""Puts a context's whole graph together, block by block, from the tensors that each one has."""

from collections.abc import Sequence

from infercts.memory.architectures import ASSISTANT, CHECKED_ON_CPU, WITHOUT_LOGITS
from infercts.memory.context import Context
from infercts.memory.graph import deepseek4, qwen4exp
from infercts.memory.graph.allocate import Arena, allocate
from infercts.memory.graph.attention import attention
from infercts.memory.graph.feed_forward import experts_beside_dense, feed_forward, has_feed_forward
from infercts.memory.graph.indexers import sparse_mask
from infercts.memory.graph.nodes import Tensor
from infercts.memory.graph.recurrent import recurrent
from infercts.memory.graph.schedule import schedule
from infercts.memory.graph.step import INDEX, Step
from infercts.memory.launch import HOST, Launch
from infercts.memory.model import Model, Placement
from infercts.memory.units import FLOAT

# These run their last block on every token, where others drop those without logits first.
_LATE_OUTPUTS = (
    "gemma4",
    "gpt-oss",
    "nemotron_h",
    "nemotron_h_moe",
    "qwen3next",
    "qwen35",
    "qwen35moe",
)


def compute_buffers(
    model: Model, launch: Launch, placement: Placement, context: Context, blocks: Sequence[int]
) -> dict[int, Arena]:
    """Each device's, for a full microbatch against a full cache."""
    step = Step(model, launch, placement, context)
    is_head = blocks[0] >= model.shape.trunk
    if model.shape.architecture == ASSISTANT:
        x = _assistant(step)
    else:
        x = _head(step, blocks[0]) if is_head else _trunk(step, blocks)
    x.kept = True
    if launch.embeddings:  # pooling may take a transposed copy
        step.op(FLOAT * model.shape.embedding * context.slots, step.op(x.size, x.view()))
    weight = step.weights.get("nextn.shared_head_head") or placement.outer.tensors.get("output")
    if weight and model.shape.architecture not in WITHOUT_LOGITS:
        logits = step.weighted(step.floats(model.vocabulary), weight, step.tokens, x)
        logits.kept = True
        if is_head:  # its tokens are sampled on the device, from a padded copy
            step.op(logits.size + FLOAT * model.vocabulary, logits)
    pipelined = (
        len(launch.devices) > 1
        and placement.all_layers
        and launch.cache_on_device
        and not launch.offload.overrides
    )
    return allocate(schedule(step, pipelined))


def _embedded(step: Step, table: Tensor) -> Tensor:
    tokens = step.shared_input("tokens", INDEX * step.tokens)
    return step.weighted(step.floats(step.shape.embedding), table, 0, tokens)


def _trunk(step: Step, blocks: Sequence[int]) -> Tensor:
    shape = step.shape
    early_rows = _per_layer_rows(step) if shape.architecture == "gemma4" else None
    x = _first_state(step)
    if shape.architecture.startswith("gemma") or shape.flag("embedding_scale"):
        x = step.elementwise(x)
    per_layer = _per_layer_inputs(step, x, early_rows or _per_layer_rows(step))
    step.settle()
    if shape.streams > 1:
        x = step.op(x.size * shape.streams, x.view())
    late = shape.architecture in _LATE_OUTPUTS or step.launch.mtp or _mixes_streams(step)
    earlier = None
    for index in blocks:
        step.enter(index)
        if (span := shape.count("attn_res.block_size")) and index == blocks[-1]:
            # kimi-k3 keeps the residual of every span of blocks, and weighs them anew in each.
            earlier = step.op(x.size * (index // span + 2), x)
            x = step.op(x.size, step.op(earlier.size, earlier), x)
        if per_layer and step.layer.ngram and _has_streams(step):
            x = qwen4exp.ngram_layer(step, x, per_layer)
        x = _block(step, x, drops_tokens=index == blocks[-1] and not late)
        if per_layer and "inp_gate" in step.weights:
            gate = step.linear("inp_gate", x)
            gated = step.elementwise(gate, per_layer.view(gate.size))
            x = step.elementwise(x, step.norm("post_norm", step.linear("proj", gated)))
    step.leave()
    if earlier:
        step.op(0, earlier)
    return _final(step, x, "output", late)


def _first_state(step: Step) -> Tensor:
    shape, size = step.shape, step.floats(step.shape.embedding)
    positions = step.weights.get("position_embd")
    placed = positions and step.weighted(size, positions, 0)
    x = _embedded(step, step.weight("token_embd"))
    # For embeddings in place of tokens, as from a projector, which may feed several layers.
    given = step.input(size * (1 + shape.count("n_deepstack_layers")))
    # Builds after b11368 also take a batch that mixes the two, and never reuse its room.
    is_mixed = shape.architecture in CHECKED_ON_CPU or step.launch.embeddings
    rows = is_mixed and not shape.compressing and _embedded(step, step.weight("token_embd"))
    if given.size > size:
        padded, rows = step.op(given.size, x), rows and step.op(given.size, rows)
        padded.kept, x = True, padded.view(size)
    if rows:
        step.op(given.size, step.input(given.size)).device = HOST
        step.op(0, rows).device = HOST
    return step.norm("token_embd_norm", step.elementwise(placed, x) if placed else x)


def _assistant(step: Step) -> Tensor:
    """Gemma 4's draft model takes the next token and its target's last state."""
    size = step.floats(step.shape.count("embedding_length_out"))
    step.input(size)
    x = step.linear("nextn.pre_projection", step.op(2 * size, step.op(size), step.input(size)))
    for index in range(step.shape.blocks):
        step.enter(index)
        x = _block(step, x, drops_tokens=index == step.shape.blocks - 1)
    step.leave()
    return step.norm("output_norm", x)


def _per_layer_rows(step: Step) -> Tensor | None:
    """Rows of the table that may be read lazily: qwen4exp's n-grams, or Gemma's layer inputs."""
    lazy = step.placement.lazy
    table = Tensor.weight(lazy.size, 0, HOST, lazy.shape) if lazy else None
    if not (table := table or step.weights.get("per_layer_token_embd")):
        return None
    shape = step.shape
    rows = max((shape.count("ple.ngram_size") - 1) * shape.count("ple.heads_per_ngram"), 1)
    indices = step.input(INDEX * rows * step.tokens)
    return step.weighted(step.floats(rows * table.shape[0]), table, 0, indices).view()


def _per_layer_inputs(step: Step, x: Tensor, looked_up: Tensor | None) -> Tensor | None:
    if not looked_up or "per_layer_model_proj" not in step.weights:
        return looked_up
    projected = step.norm("per_layer_proj_norm", step.linear("per_layer_model_proj", x).view())
    return step.op(projected.size, step.elementwise(projected, step.elementwise(looked_up)))


def _head(step: Step, index: int) -> Tensor:
    """An MTP head takes the next token and the trunk's last state."""
    table = step.weight("token_embd")
    step.enter(index)
    x = step.norm("nextn.enorm", _embedded(step, step.weights.get("nextn.embed_tokens", table)))
    state = step.input(
        x.size * (step.shape.streams if _has_streams(step) or _mixes_streams(step) else 1)
    )
    if _has_streams(step) or _mixes_streams(step):
        x, state = step.op(state.size, x.view()), state.view()
    joined = step.op(2 * state.size, x, step.norm("nextn.hnorm", state))
    x = step.weighted(state.size, step.weight("nextn.eh_proj"), step.tokens, joined)
    return _final(step, _block(step, x, drops_tokens=False), "nextn", late=True)


def _final(step: Step, x: Tensor, owner: str, late: bool) -> Tensor:
    if _has_streams(step):
        if late:
            x.kept = owner == "output"  # for the head to read
            (x,) = step.only_outputs(x)
        return qwen4exp.mix_streams(step, x, "output_hc" if owner == "output" else "nextn.hc_head")[
            0
        ]
    if x.size > step.floats(step.shape.embedding):  # still in streams
        x.kept = owner == "output"
        x, late = deepseek4.mixed(step, step.only_outputs(x)[0], "output_hc_fn")[0], False
    x = step.norm("output_norm" if owner == "output" else "nextn.shared_head_norm", x)
    x.kept = True
    return step.only_outputs(x)[0] if late else x


def _has_streams(step: Step) -> bool:
    return step.shape.architecture == "qwen4exp"


def _mixes_streams(step: Step) -> bool:
    """As DeepSeek V4 does. An MTP head does only if its own block has the weights."""
    blocks = step.placement.blocks
    return "hc_attn_fn" in (step.weights if "attn_norm" in step.weights else blocks[0].tensors)


def _mixer(step: Step, x: Tensor) -> Tensor | None:
    if step.layer.recurrent:
        y = recurrent(step, x)
        return step.elementwise(y, attention(step, x)) if step.layer.kv_heads else y
    if not step.layer.kv_heads:
        return None
    if step.shape.compressing:
        return deepseek4.compressed_attention(step, x)
    if not _has_streams(step):
        return attention(step, x, sparse_mask(step, x))
    is_indexed = _has_streams(step) and "indexer.k_proj" in step.weights
    return attention(step, x, qwen4exp.indexed_mask(step, x) if is_indexed else None)


def _block(step: Step, x: Tensor, drops_tokens: bool) -> Tensor:
    if _has_streams(step):
        return _block_of_streams(step, x, drops_tokens)
    if _mixes_streams(step):
        x = deepseek4.through_streams(step, x, "attn", lambda y: _mixer(step, y) or y)
        return step.pin(deepseek4.through_streams(step, x, "ffn", lambda y: feed_forward(step, y)))
    normed = step.norm("attn_norm", x)
    y = _mixer(step, normed)
    # post_attention_norm follows attention where there is an ffn_norm, and else stands in for it.
    ffn_norm = "ffn_norm" if "ffn_norm" in step.weights else "post_attention_norm"
    if drops_tokens and y:
        y, x = step.only_outputs(y, x)
    elif drops_tokens:
        (x,) = step.only_outputs(x)
    if y:
        y = step.norm("post_attention_norm", y) if ffn_norm == "ffn_norm" else y
        x = step.norm("attn_output_norm", step.elementwise(y, x))
    if "pre_ffw_norm_2" in step.weights:
        x = step.elementwise(step.norm("post_ffw_norm", experts_beside_dense(step, x)), x)
    elif has_feed_forward(step):
        # With one norm for the block, the feed-forward reads the same input as attention.
        shares_norm = ffn_norm not in step.weights and "attn_norm" in step.weights
        y = feed_forward(
            step, normed if shares_norm and not drops_tokens else step.norm(ffn_norm, x)
        )
        y = step.norm("post_ffw_norm", y)
        x = step.elementwise(x, y) if step.shape.architecture == "phi3" else step.elementwise(y, x)
    return step.pin(x)


def _block_of_streams(step: Step, streams: Tensor, drops_tokens: bool) -> Tensor:
    x, normed = qwen4exp.mix_streams(step, streams, "hc_attn")
    y = _mixer(step, x) or x
    shares = step.linear("hc_attn_inject", normed)
    if drops_tokens:
        y, streams, shares = step.only_outputs(y, streams, shares)
    streams = qwen4exp.add_to_streams(step, streams, y, shares)
    x, normed = qwen4exp.mix_streams(step, streams, "hc_ffn")
    y = feed_forward(step, x)
    shares = step.linear("hc_ffn_inject", normed)
    return step.pin(qwen4exp.add_to_streams(step, streams, y, shares))
