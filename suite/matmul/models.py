"""The cases and workloads of a model's linear layers."""

from infercts.models.shapes import Formats
from infercts.protocol.matmul import UNQUANTIZED
from suite.common.case import CONTIGUOUS
from suite.matmul.case import MatmulCase
from suite.matmul.perf import matmul_workload
from suite.matmul.quantize_case import QuantizeCase

_MOST_HOST_PRODUCTS = 2**32  # for a call that also runs on a CPU
_MOST_OUTPUTS = 2**24
_TIMED_LAYERS = 2
_FP8_QUERIES = Formats(activations="fp8-tensor", static=True)


def matmul_cases(model):
    for layer in model.linears:
        formats, size = layer.formats, layer.n * layer.k * layer.batch
        longest = min(model.max_len, 2050, _MOST_OUTPUTS // (layer.n * layer.batch))
        rows = [m for m in (1, 45, longest) if m <= longest] or [1]
        anywhere = [m for m in rows[1:] if m * size <= _MOST_HOST_PRODUCTS]
        case = MatmulCase(
            m=1,
            n=layer.n,
            k=layer.k,
            then=tuple((m, layer.n, layer.k) for m in anywhere),
            then_on_gpu=tuple(m for m in rows[1:] if m not in anywhere),
            weights=formats.weights or UNQUANTIZED,
            activations=formats.activations,
            weight_only=not formats.activations,
            any_scales=not formats.power_of_two,
            bias=layer.bias,
            fp32_out=layer.fp32_out,
            batch=layer.batch if layer.batch > 1 else None,
            dtype=model.dtype,
            off=CONTIGUOUS,
        )
        yield f"matmul-{layer.name}", case


def quantize_cases(model):
    inputs = {(x.formats, x.k) for x in model.linears if x.formats.activations}
    cached = [x for x in model.attention if model.fp8_cache and not x.expanded]
    inputs |= {(_FP8_QUERIES, x.heads[0] * x.head_size[0]) for x in cached}
    cases = {}
    for formats, depth in inputs:
        is_given = formats.static and formats.activations == "fp8-tensor"
        rule = "given" if is_given else "power-of-two" if formats.power_of_two else "amax"
        cases[f"quantize-{formats.activations}-{rule}-{depth}"] = QuantizeCase(
            m=1,
            k=depth,
            then=((min(model.max_len, 301), depth),),
            format=formats.activations,
            rule=rule,
            dtype=model.dtype,
            off=CONTIGUOUS,
        )
    return sorted(cases.items())


def matmul_workloads(model):
    """Of the largest layers, but for the one that makes the logits."""
    layers = [x for x in model.linears if x.batch == 1 and x.n != model.vocabulary]
    for layer in sorted(layers, key=lambda x: -x.n * x.k)[:_TIMED_LAYERS]:
        formats = layer.formats.weights or UNQUANTIZED, layer.formats.activations
        for m in dict.fromkeys((16, min(2048, model.max_len))):
            yield f"matmul-{layer.name}-{m}", matmul_workload(m, layer.n, layer.k, *formats)
