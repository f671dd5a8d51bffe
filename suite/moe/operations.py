"""The records of routing and of experts."""

from infercts.protocol import Condition
from infercts.protocol.matmul import UNQUANTIZED
from suite.common.operation import LARGE_POOL, SMALL_POOL, Operation, one_step
from suite.moe import axes
from suite.moe.case import FORMATS, GLUS, ExpertsCase, draw_case
from suite.moe.perf import experts_workload, route_workload
from suite.moe.problem import Problem
from suite.moe.routing import RouteCase, RouteProblem, RouteStep, draw_route_case
from suite.moe.step import experts_steps

_QWEN = {"experts": 256, "chosen": 8, "hidden": 2048, "width": 512, "glu": GLUS["swiglu"]}
_V32_EIGHTH = _QWEN | {"hidden": 7168, "width": 256}
_GPT_OSS = {"experts": 32, "chosen": 4, "hidden": 2880, "width": 2880, "bias": True}
_GPT_OSS |= {"glu": GLUS["gpt-oss-glu"]}
_V32_ROUTER = {"experts": 256, "chosen": 8, "groups": 8, "kept_groups": 4, "scale": 2.5}
_V32_ROUTER |= {"score": "sigmoid", "bias": "small"}


def _routers_of(model):
    for router in model.routers:
        names = "experts", "chosen", "score", "renormalize", "scale", "groups", "kept_groups"
        case = RouteCase(**{name: getattr(router, name) for name in names})
        case = case.but(dtype="float32" if router.fp32_logits else model.dtype)
        for step, tokens in ("decode", 3), ("prefill", min(model.max_len, 1100)):
            yield (
                f"{router.name}-{step}",
                case.but(tokens=tokens, bias="small" if router.bias else None),
            )


def _fields_of(model, layer):
    return {
        "format": layer.formats.weights or UNQUANTIZED,
        "dtype": model.dtype,
        "glu": (layer.alpha, layer.beta, layer.limit),
        "bias": layer.bias,
    }


def _experts_of(model):
    """A whole layer has billions of weights. So few experts get the real widths."""
    for layer in model.experts:
        case = ExpertsCase(tokens=min(model.max_len, 300), **_fields_of(model, layer))
        case = case.but(prefixes=tuple(n for n in (1, 20) if n < case.tokens))
        yield f"{layer.name}-widths", case.but(experts=2, hidden=layer.hidden, width=layer.width)
        if layer.local < layer.experts:
            case = case.but(expert_map="range", cards=layer.experts // layer.local)
        case = case.but(experts=layer.local, chosen=layer.chosen, hidden=128, width=128)
        any_scales = not layer.formats.power_of_two
        yield f"{layer.name}-counts", case.but(pattern="selector", any_scales=any_scales)


def _workloads_of(model):
    """As many of the experts as fit in a few GiB."""
    for layer in model.experts:
        fitting = max(layer.chosen, 2**30 // (3 * layer.hidden * layer.width))
        sizes = {"chosen": layer.chosen, "hidden": layer.hidden, "width": layer.width}
        sizes["experts"] = max(layer.chosen, min(layer.local, fitting))
        for tokens in 32, min(2048, model.max_len):
            name = f"{layer.name}-{sizes['experts']}x{tokens}"
            yield name, experts_workload(tokens, **sizes, **_fields_of(model, layer))


def _compile_shapes():
    """Tiles follow from the rows that an expert can expect, so the prefixes reach other ones."""
    case = ExpertsCase(tokens=640, experts=4, chosen=1, hidden=256, width=128)
    steps = {"mxfp4": (2, 128), UNQUANTIZED: (1, 2), "fp8-block": (1, 2), "nvfp4": (1,)}
    shapes = {"decode": case.but(tokens=1, format="mxfp4")}
    shapes |= {name: case.but(format=name, prefixes=tokens) for name, tokens in steps.items()}
    shapes["fp8-block, wide"] = case.but(format="fp8-block", width=1280)
    shapes = {name: x.under(*SMALL_POOL) for name, x in shapes.items()}
    far = case.but(tokens=24, dtype="float16").under(Condition.STRIDED_IO, *LARGE_POOL)
    return shapes | {"fp16, over 2 GiB": far}


ROUTE = Operation(
    name="route",
    problem=RouteProblem,
    steps=one_step(RouteStep),
    typical=RouteCase(),
    axes=axes.ROUTE_AXES,
    crossing=axes.ROUTE_CROSSING,
    ragged=lambda case: case.but(experts=60),
    draw=draw_route_case,
    compile_shapes={
        "4 of 8 groups": RouteCase(**_V32_ROUTER).under(),
        "10 of 512": RouteCase(experts=512, chosen=10).under(),
    },
    workloads={"route-v3.2-64": route_workload(tokens=64, **_V32_ROUTER)},
    of_model=_routers_of,
    unit_tests=[
        RouteCase(),
        RouteCase(**_V32_ROUTER),
        RouteCase(score="sqrt-softplus", bias="small"),
    ],
)
EXPERTS = Operation(
    name="experts",
    problem=Problem,
    steps=experts_steps,
    typical=ExpertsCase(),
    axes=axes.AXES,
    crossing=axes.CROSSING,
    ragged=lambda case: case.but(format="mxfp4", hidden=96, width=160),
    draw=draw_case,
    compile_shapes=_compile_shapes(),
    workloads={
        "experts-bf16-qwen-1": experts_workload(1, 0.25, format=UNQUANTIZED, **_QWEN),
        "experts-bf16-qwen-2048": experts_workload(2048, 0.5, format=UNQUANTIZED, **_QWEN),
        "experts-bf16-gpt-oss-32": experts_workload(32, 0.65, format=UNQUANTIZED, **_GPT_OSS),
        "experts-bf16-gpt-oss-2048": experts_workload(2048, format=UNQUANTIZED, **_GPT_OSS),
        "experts-fp8-qwen-32": experts_workload(32, format="fp8-block", **_QWEN),
        "experts-fp8-qwen-2048": experts_workload(2048, format="fp8-block", **_QWEN),
        "experts-fp8-v3.2-1": experts_workload(1, 0.18, format="fp8-block", **_V32_EIGHTH),
        "experts-fp8-v3.2-32": experts_workload(32, 0.55, format="fp8-block", **_V32_EIGHTH),
        "experts-fp8-v3.2-2048": experts_workload(2048, 0.28, format="fp8-block", **_V32_EIGHTH),
        "experts-mxfp4-gpt-oss-1": experts_workload(1, 0.15, format="mxfp4", **_GPT_OSS),
        "experts-mxfp4-gpt-oss-32": experts_workload(32, 0.35, format="mxfp4", **_GPT_OSS),
        "experts-mxfp4-gpt-oss-256": experts_workload(256, format="mxfp4", **_GPT_OSS),
        "experts-mxfp4-gpt-oss-2048": experts_workload(2048, 0.3, format="mxfp4", **_GPT_OSS),
    },
    of_model=_experts_of,
    workloads_of_model=_workloads_of,
    unit_tests=[
        ExpertsCase(pattern="normal", shift=0, hidden=128, width=128, live=4, format=name, **extras)
        for name in FORMATS
        for extras in ({}, {"bias": True, "glu": GLUS["gpt-oss-glu"], "expert_map": "range"})
    ],
)
OPERATIONS = [ROUTE, EXPERTS]
