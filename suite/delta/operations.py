"""The records of the gated delta rule and its convolution."""

from suite.common.batching import cut_to
from suite.common.operation import LARGE_POOL, SMALL_POOL, Operation
from suite.delta import axes
from suite.delta.case import ConvCase, RuleCase, draw_convolution, draw_rule
from suite.delta.perf import convolution_workload, rule_workload
from suite.delta.problem import ConvProblem, RuleProblem
from suite.delta.step import convolution_steps, rule_steps

_TYPICAL = (70, 73), (1, 1), (2, 8), (19, 19)
_STEPS = {
    "prefill": ((200, 300), (70, 70), (1, 9)),
    "verify": ((4, 7), (2, 3)),
    "decode": ((1, 1), (1, 2), (1, 101)),
}
_TIMED_STEPS = ("decode", 64, 1), ("verify", 16, 4), ("prefill", 1, 8192)


def _rule_fields(model, layer):
    key_dim, value_dim = layer.head_size
    return {
        "heads": layer.heads,
        "head_size": key_dim if key_dim == value_dim else layer.head_size,
        "half_state": layer.state_dtype != "float32",
        "dtype": model.dtype,
    }


def _convolution_fields(model, layer):
    return {"channels": layer.channels, "taps": layer.taps, "dtype": model.dtype}


def _cases_of(like, name, fields_of):
    def cases(model):
        for layer in model.delta:
            for step, requests in _STEPS.items():
                case = like.but(step=step, requests=cut_to(model.max_len, requests))
                yield f"{layer.name}-{name}-{step}", case.but(**fields_of(model, layer))

    return cases


def _workloads_of(workload, name, fields_of):
    def workloads(model):
        for layer in model.delta:
            for step, count, new in _TIMED_STEPS:
                new = min(new, model.max_len)
                timed = workload(step, count, new, **fields_of(model, layer))
                yield f"{layer.name}-{name}-{count}x{new}", timed

    return workloads


def _each_step(like):
    return {step: like.but(step=step, requests=requests) for step, requests in _STEPS.items()}


_RULE = RuleCase(requests=_TYPICAL)
_CONV = ConvCase(requests=_TYPICAL)
_QWEN_CONV = _CONV.but(bias=False, silu=True)
_RULES, _CONVS = _each_step(_RULE.but(packed=True)), _each_step(_QWEN_CONV.but(channels=8192))

DELTA_RULE = Operation(
    name="delta_rule",
    problem=RuleProblem,
    steps=rule_steps,
    typical=_RULE,
    axes=axes.RULE_AXES,
    crossing=axes.RULE_CROSSING,
    ragged=lambda case: case.but(heads=(1, 3), head_size=(80, 48)),
    draw=draw_rule,
    compile_shapes={
        **{step: case.under(*SMALL_POOL) for step, case in _RULES.items()},
        "prefill, keys of 256": _RULES["prefill"].but(head_size=(256, 64)).under(*SMALL_POOL),
        "verify, fp16, over 2 GiB": _RULES["verify"]
        .but(dtype="float16", half_state=True)
        .under(*LARGE_POOL),
    },
    workloads={
        "delta-1x1": rule_workload("decode", 1, 1),
        "delta-64x1": rule_workload("decode", 64, 1, must_reach={"sm90": 0.6}),
        "delta-64x1-bf16": rule_workload(
            "decode", 64, 1, half_state=True, must_reach={"sm90": 0.6}
        ),
        "delta-32x1-16-heads": rule_workload("decode", 32, 1, (4, 16)),
        "delta-verify-1x4": rule_workload("verify", 1, 4),
        "delta-verify-16x4": rule_workload("verify", 16, 4, must_reach={"sm90": 0.5}),
        "delta-prefill-1x512": rule_workload("prefill", 1, 512),
        "delta-prefill-1x8192": rule_workload("prefill", 1, 8192, must_reach={"sm90": 0.1}),
        "delta-prefill-16x500": rule_workload("prefill", 16, 500),
        "delta-prefill-1x8192-16-heads": rule_workload("prefill", 1, 8192, (4, 16)),
    },
    of_model=_cases_of(_RULE.but(packed=True), "rule", _rule_fields),
    workloads_of_model=_workloads_of(rule_workload, "rule", _rule_fields),
    unit_tests=list(_each_step(_RULE.but(keys="normal")).values()),
)
CAUSAL_CONV = Operation(
    name="causal_conv",
    problem=ConvProblem,
    steps=convolution_steps,
    typical=_CONV,
    axes=axes.CONV_AXES,
    crossing=axes.CONV_CROSSING,
    ragged=lambda case: case.but(channels=300),
    draw=draw_convolution,
    compile_shapes={
        **{f"convolution, {step}": case.under(*SMALL_POOL) for step, case in _CONVS.items()},
    },
    workloads={
        "causal-conv-64x1": convolution_workload("decode", 64, 1),
        "causal-conv-1x8192": convolution_workload("prefill", 1, 8192, must_reach={"sm90": 0.5}),
    },
    of_model=_cases_of(_QWEN_CONV, "convolution", _convolution_fields),
    workloads_of_model=_workloads_of(convolution_workload, "convolution", _convolution_fields),
    unit_tests=list(_each_step(_CONV).values()),
)
OPERATIONS = [DELTA_RULE, CAUSAL_CONV]
