"""The latent steps that serving a model takes, at that model's shapes."""

from suite.common.batching import cut_to
from suite.latent.case import DenseCase, SparseCase
from suite.latent.merge import MergeCase
from suite.latent.perf import K, dense_workload, sparse_workload

_LONGEST = 32 * K  # keys of a dense case, which the oracle holds several times over in float64


def _shared(model, layer):
    return {
        "heads": layer.heads,
        "head_size": layer.key_size,
        "scale": layer.scale,
        "sinks": layer.sinks,
    }


def _dense(model, layer, *requests, **fields):
    fields |= _shared(model, layer) | {"fp8": model.fp8_cache, "page_size": model.page_size}
    return DenseCase(requests=cut_to(model.max_len, requests), **fields)


def dense_cases(model):
    for layer in (layer for layer in model.latent if not layer.is_sparse):
        steps = {
            "decode": _dense(model, layer, (1, 2100), (1, 257), (1, 1), lse=not layer.sinks),
            "decode-batch": _dense(model, layer, *[(1, 3 + n % 7 * 41) for n in range(48)]),
            "verify": _dense(model, layer, (3, 700), (3, 131)),
            "longest": _dense(model, layer, (1, _LONGEST), pattern="census"),
        }
        yield from ((f"{layer.name}-{name}", case) for name, case in steps.items())


def _sparse(model, layer, format, *fractions, **fields):
    """Each row's lists are so full. The window comes first, and then the chosen entries."""
    widths = [(k, ratio) for k, ratio in ((layer.window, 1), (layer.k, layer.ratio)) if k]
    names = ("lengths", "k", "page_size"), ("second", "second_k", "second_page_size")
    for (lengths, width, page), (k, ratio) in zip(names, widths, strict=False):
        most = max(1, min(k, model.max_len // ratio, _LONGEST // 4))
        fields[lengths] = tuple(round(most * fraction) for fraction in fractions)
        fields[width] = k if most == k else None
        fields[page] = model.page_size and max(model.page_size // ratio, 1)
    fp8 = format == "plain" and model.fp8_cache
    return SparseCase(format=format, fp8=fp8, **_shared(model, layer), **fields)


def _sparse_layers(model):
    for layer in (layer for layer in model.latent if layer.is_sparse):
        yield from ((f"{layer.name}-{format}", layer, format) for format in layer.formats)


def sparse_cases(model):
    for name, layer, format in _sparse_layers(model):
        yield f"{name}-decode", _sparse(model, layer, format, 1, 0.51, 0.01)
        yield f"{name}-short", _sparse(model, layer, format, 1, holes="trailing")
        yield f"{name}-prefill", _sparse(model, layer, format, 0.13, 0.02, 0.07, tokens=70)


def merge_cases(model):
    """Of a chunked prefill's parts, and of a context that several cards share."""
    case = MergeCase(tokens=130, dtype=model.dtype, lse=True)
    for layer in (layer for layer in model.attention if layer.expanded):
        sizes = {"heads": layer.heads[0], "head_size": layer.head_size[1]}
        yield f"{layer.name}-merge", case.but(empty=True, **sizes)
    for layer in (layer for layer in model.latent if not layer.is_sparse):
        yield f"{layer.name}-merge", case.but(tokens=9, heads=layer.heads, head_size=512)


def dense_workloads(model):
    for layer in (layer for layer in model.latent if not layer.is_sparse):
        case = _dense(model, layer, *[(1, 4 * K)] * 32)
        yield f"{layer.name}-32x{case.requests[0][1]}", dense_workload(case)


def sparse_workloads(model):
    for name, layer, format in _sparse_layers(model):
        yield f"{name}-32", sparse_workload(_sparse(model, layer, format, 1, tokens=32))
