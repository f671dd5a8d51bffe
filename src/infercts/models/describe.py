"""A layer's parts in words, with the operations that test each."""

from collections.abc import Iterator

from infercts.models import shapes
from infercts.models.shapes import Formats, Layer, Part, Shapes


def describe(layer: Layer, model: Shapes) -> Iterator[tuple[str, str, str]]:
    """Each part's role, operations and sizes."""
    for part in layer.parts:
        operations, *facts = _facts(part)
        role = getattr(part, "name", type(part).__name__.lower())
        yield role, str(operations), ", ".join(fact for fact in facts if isinstance(fact, str))
    if layer.kind == "head":
        yield "filter", "top_k_top_p", f"{model.vocabulary} logits"


def _formats(formats: Formats) -> str:
    if not formats.weights:
        return "16-bit"
    inputs = f"{'static ' * formats.static}{formats.activations or '16-bit'} activations"
    return f"{formats.weights} weights, {inputs}{', power-of-two scales' * formats.power_of_two}"


def _glu(part: shapes.Activation | shapes.Experts) -> list[object]:
    is_shifted = (part.alpha, part.beta) != (1, 0)
    return [
        is_shifted and f"alpha {part.alpha:g}, beta {part.beta:g}",
        part.limit and f"limit {part.limit:g}",
    ]


def _facts(part: Part) -> list[object]:
    """The operations, and then facts, of which those that are no text do not apply."""
    match part:
        case shapes.Linear():
            return [
                "quantize, scaled_matmul" if part.formats.activations else "scaled_matmul",
                f"N {part.n}, K {part.k}",
                part.batch > 1 and f"for each of {part.batch} heads",
                _formats(part.formats),
                part.bias and "bias",
                part.fp32_out and "fp32 output",
            ]
        case shapes.Attention(heads=(query, kv), head_size=(size, v_size)):
            return [
                "paged_attention, merge_attention"
                if part.expanded
                else "kv_store, paged_attention",
                f"{query} query and {kv} KV heads of {size}",
                size != v_size and f"values of {v_size}",
                part.window and f"window {part.window}",
                part.chunk and f"chunks of {part.chunk}",
                part.softcap and f"softcap {part.softcap:g}",
                part.scale and f"scale {part.scale:.6g}",
                part.sinks and "sinks",
            ]
        case shapes.Latent():
            return [
                f"latent_store, {'sparse' if part.is_sparse else 'latent'}_attention",
                f"{part.heads} heads, keys of {part.key_size}, scale {part.scale:.6g}",
                f"{' or '.join(part.formats)} cache",
                part.window and f"window {part.window}",
                part.k and f"up to {part.k} entries",
                part.sinks and "sinks",
            ]
        case shapes.Indexer():
            return [
                "indexer_*, topk",
                f"{part.heads} heads of {part.head_size}, top {part.k}",
                f"{' or '.join(part.caches)} cache",
                part.candidates and "{} candidate blocks of {}".format(*part.candidates),
            ]
        case shapes.Delta():
            return [
                "causal_conv, delta_rule",
                "{} key and {} value heads of {} and {}".format(*part.heads, *part.head_size),
                f"{part.taps} taps, {part.state_dtype} state",
            ]
        case shapes.Convolution():
            return ["sconv", f"{part.heads} heads of {part.width}, {part.taps} taps"]
        case shapes.Router():
            return [
                "route",
                f"{part.chosen} of {part.experts}, {part.score}",
                part.bias and "bias",
                part.groups > 1 and f"{part.kept_groups} of {part.groups} groups",
                part.renormalize and "renormalised",
                part.scale != 1 and f"times {part.scale:g}",
            ]
        case shapes.Experts():
            held = f"{part.local} of " * (part.local < part.experts)
            sizes = f"{held}{part.experts} experts, hidden {part.hidden}, width {part.width}"
            return ["experts", sizes, _formats(part.formats), part.bias and "bias", *_glu(part)]
        case shapes.Rope():
            return [
                "rope",
                "{} query and {} key heads of {}".format(*part.heads, part.head_size),
                f"{part.columns} columns from {part.offset}",
                "adjacent pairs" if part.interleaved else "halves",
                part.inverse and "inverse",
            ]
        case shapes.Norm():
            return [
                "add_rms_norm",
                f"{part.heads} heads of {part.size}" if part.heads > 1 else f"size {part.size}",
                f"eps {part.eps:g}",
                part.weight_offset and f"{part.weight_offset:g} added to the weight",
                part.residual and "residual",
                part.centered and "LayerNorm",
            ]
        case shapes.Activation():
            return ["gated_activation", f"width {part.width}, {part.function}", *_glu(part)]
        case shapes.GatedNorm():
            return ["gated_norm", f"{part.heads} heads of {part.size}, {part.function}"]
        case shapes.Gate():
            gates = {0: "no gate", 1: "one gate a token"}.get(part.gate_width, "a gate a column")
            return ["gated_add", f"width {part.width}, {gates}", part.adds and "a sum"]
