"""The links that multiply by weights: linear layers, and experts with their router."""

from dataclasses import replace
from types import SimpleNamespace

import torch

from infercts import Experts, Glu, Quantized, Routing
from infercts.harness.cases.checks import assert_within
from infercts.protocol.matmul import FORMATS, UNQUANTIZED
from reference import matmul as oracle
from reference import quantized
from suite.matmul import quantize as quantizing
from suite.matmul.matrices import gathered
from suite.models.chain.values import Weights, resolved
from suite.moe.matrices import random_matrices
from suite.moe.problem import judge_experts
from suite.moe.routing import judge_route

_DISTINCT_ROWS = 5 * 128  # whole blocks, and no power of two
_LARGEST_INPUT = 17.0  # that static scales leave room for
_MOST_EXPERTS, _MOST_EXPERT_WEIGHTS, _WIDTH_UNIT = 32, 2**26, 128


def _matrices(chain, formats, *shape):
    """[E, N, K], which keep the size of their input."""
    format = formats.weights or UNQUANTIZED
    case = SimpleNamespace(format=format, dtype=chain.dtype_name, any_scales=_any_scales(formats))
    fp8 = chain.fp8 if format.startswith("fp8") else torch.float8_e4m3fn
    return random_matrices(chain.draws, case, fp8, shape, 3 / shape[2] ** 0.5)


def _any_scales(formats):
    return (formats.weights or "").startswith("fp8") and not formats.power_of_two


def _exact(matrix):
    if isinstance(matrix, torch.Tensor):
        return matrix.double()
    return quantized.dequantize(matrix.values, matrix.scales, matrix.format, matrix.global_scale)


def _repeated(stage, rows, count):
    room = stage.unguarded((count, rows.shape[1]), rows.dtype)
    index = torch.arange(count, device=stage.device) % len(rows)
    return gathered(rows.to(stage.device), index, room)


def _linear_weights(chain, part):
    """Its judge gets the distinct rows alone."""
    rows = _matrices(chain, part.formats, 1, min(part.n, _DISTINCT_ROWS), part.k)
    rows = rows.select(0) if part.formats.weights else rows[0]

    def place(stage):
        if not part.formats.weights:
            return _repeated(stage, rows, part.n)
        blocks = FORMATS[rows.format].scale_shape(part.n, part.k)[0]
        whole = replace(
            rows,
            values=_repeated(stage, rows.values, part.n),
            scales=_repeated(stage, rows.scales, blocks),
            global_scale=None if rows.global_scale is None else rows.global_scale.to(stage.device),
        )
        return chain.context("scaled_matmul").hook("pack_weight", whole) or whole

    return Weights(rows, place)


def _quantize(chain, part, x):
    format, form = part.formats.activations, FORMATS[part.formats.activations]
    is_given = part.formats.static and format == "fp8-tensor"
    rule = "given" if is_given else "power-of-two" if part.formats.power_of_two else "amax"
    quantizer = quantizing.quantizer_of(format, rule, chain.context("quantize"))
    values_type = quantized.stored(torch.zeros(2), quantizer.element).dtype
    scales_type = quantized.stored_scales(torch.ones(1), format).dtype
    if is_given:
        scales = chain.given("scale", torch.tensor([[_LARGEST_INPUT / 448]]))
    else:
        scales = chain.output("scales", *form.scale_shape(chain.tokens, part.k), dtype=scales_type)
    out = Quantized(
        chain.rows("values", part.k // form.per_byte, dtype=values_type),
        *(scales, format),
        chain.scalar("global scale", _LARGEST_INPUT / 448 / 6) if format == "nvfp4" else None,
        rule,
    )
    uses = {
        "given-scale": is_given,
        "dynamic-tensor-scale": format == "fp8-tensor" and not is_given,
        "power-of-two-scales": rule == "power-of-two",
    }
    needs = chain.needs(uses, {"m": chain.tokens, "k": part.k}, formats=[format])
    chain.call(
        *(f"the input of {part.name}", "quantize", needs, x, out),
        judge=lambda x, got: quantizing.judge(quantizer, x, got),
    )
    return out


def _multiply(chain, part, a, w, out):
    formats, context = part.formats, chain.context("scaled_matmul")
    bias = chain.given("bias", chain.normal(_DISTINCT_ROWS)[torch.arange(part.n) % _DISTINCT_ROWS])

    def call(a, w, bias, out, _):
        packed = context.hook("pack_activation", a) if formats.activations else None
        return context.backend.scaled_matmul(packed or a, w, bias, out)

    def judge(a, w, bias, got):
        a, w = _exact(a), _exact(w)
        operands = a, w, None if bias is None else bias[: len(w)].double()
        how = oracle.Arithmetic(
            formats.activations, formats.weights, chain.dtype, got.dtype, context.scope.roundings
        )
        columns = torch.arange(part.n) % w.shape[-2]
        answer = oracle.product(*operands), oracle.error_bound(*operands, how)
        return assert_within("out", got, *(it[..., columns] for it in answer))

    uses = {
        "both-quantized": formats.activations,
        "weight-only": formats.weights and not formats.activations,
        "bias": part.bias,
        "any-scales": _any_scales(formats),
        "fp32-output": part.fp32_out,
        "batched": out.before.dim() == 3,
    }
    names = {formats.weights or UNQUANTIZED, formats.activations} - {None}
    needs = chain.needs(uses, {"m": chain.tokens, "n": part.n, "k": part.k}, formats=sorted(names))
    arguments = a, w, bias if part.bias else None, out
    chain.call(part.name, "scaled_matmul", needs, *arguments, call=call, judge=judge, out=out)
    chain.weight_count += part.n * part.k * part.batch


def linear(chain, parts, x):
    """Projections that differ in their formats each fill some of the output's columns."""
    x, widths = chain.fitted(x, parts[0].k), [part.n for part in parts]
    out = chain.rows(parts[0].name, sum(widths), dtype=parts[0].fp32_out and torch.float32)
    for part, columns in zip(parts, out.split(*widths), strict=True):
        a = _quantize(chain, part, x) if part.formats.activations else x
        _multiply(chain, part, a, _linear_weights(chain, part), columns)
    return out


def per_head(chain, part, x, out):
    """From [T, H, K] into [T, H, N]."""
    w = _matrices(chain, part.formats, part.batch, part.n, part.k)
    a, out = (it.map(lambda rows: rows.transpose(0, 1)) for it in (x, out))
    _multiply(chain, part, a, Weights(w, lambda stage: w.to(stage.device)), out)


def few_experts(router):
    """Whole groups, with enough in those that are kept to leave a choice."""
    members = max(_MOST_EXPERTS // router.groups, -(-2 * router.chosen // router.kept_groups))
    return min(router.experts, members * router.groups)


def route(chain, part, logits):
    experts = logits.width
    bias = chain.given("score bias", chain.draws.uniform(-0.1, 0.1, experts).float())
    ids = chain.rows("ids", part.chosen, dtype=torch.int32)
    weights = chain.rows("weights", part.chosen, dtype=torch.float32)
    settings = ("score", "renormalize", "scale", "groups", "kept_groups")
    routing = Routing(**{name: getattr(part, name) for name in settings})
    needs = chain.needs(
        {part.score: True, "bias": part.bias, "groups": part.groups > 1},
        {"experts": experts, "chosen": part.chosen, "groups": part.groups},
        dtype=str(logits.before.dtype).removeprefix("torch."),
    )
    arguments = logits, bias if part.bias else None, ids, weights, routing
    chain.call(part.name, "route", needs, *arguments, judge=judge_route)
    return ids, weights


def experts(chain, part, count, x, ids, weights):
    units = max(_MOST_EXPERT_WEIGHTS // (3 * count * part.hidden * _WIDTH_UNIT), 1)
    width, context = min(part.width, units * _WIDTH_UNIT), chain.context("experts")
    static = _LARGEST_INPUT / (448 * 6 if part.formats.weights == "nvfp4" else 448)
    layer = Experts(
        gate_up=_matrices(chain, part.formats, count, 2 * width, part.hidden),
        down=_matrices(chain, part.formats, count, part.hidden, width),
        gate_up_bias=chain.normal(count, 2 * width) / 2 if part.bias else None,
        down_bias=chain.normal(count, part.hidden) / 2 if part.bias else None,
        glu=Glu(part.alpha, part.beta, part.limit),
        input_scales=torch.tensor([static, 2 * static]) if part.formats.static else None,
    )

    def place(stage):
        moved = resolved(layer, lambda tensor: tensor.to(stage.device), torch.Tensor)
        return context.hook("pack_experts", moved) or moved

    def call(*arguments):
        has_plan = hasattr(context.backend, "plan_experts")
        return context.backend.experts(*arguments[: 5 + has_plan])

    glu = "gpt-oss-glu" if part.beta else "clamped-glu" if part.limit else "swiglu"
    needs = chain.needs(
        {glu: True, "bias": part.bias, "any-scales": _any_scales(part.formats)},
        {"experts": count, "chosen": part.chosen, "hidden": part.hidden, "width": width},
        formats=[part.formats.weights or UNQUANTIZED],
    )
    out, held = chain.rows(part.name, part.hidden), Weights(layer, place)
    chain.call(
        *(part.name, "experts", needs, x, held, ids, weights, out),
        call=call,
        planner=("plan_experts", x, held, ids),
        judge=lambda *arguments: judge_experts(*arguments, context.scope.roundings),
    )
    chain.weight_count += 3 * count * part.hidden * width
    return out
