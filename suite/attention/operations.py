"""The record of paged attention."""

from suite.attention import axes, models, perf
from suite.attention.case import AttentionCase, draw_case
from suite.attention.problem import Problem
from suite.attention.step import attention_steps
from suite.common.operation import LARGE_POOL, SMALL_POOL, Operation

_DECODE = AttentionCase(requests=((1, 600),) * 3, heads=(32, 8), pattern="noise").under(*LARGE_POOL)
_PREFILL = _DECODE.but(requests=((256, 256), (40, 100)), heads=(8, 2))
_LATENT = _DECODE.but(heads=(16, 1), head_size=(576, 512))
_UNIT_TEST = AttentionCase(
    requests=((1, 523), (1, 37), (1, 211)),
    heads=(4, 1),
    pattern="normal",
    scale=128**-0.5,
    splits=4,
)

ATTENTION = Operation(
    name="paged_attention",
    problem=Problem,
    steps=attention_steps,
    typical=AttentionCase(requests=((1, 200), (1, 33)), heads=(6, 2), pattern="noise"),
    axes=axes.AXES,
    crossing=axes.CROSSING,
    ragged=lambda case: case.but(head_size=80),
    draw=draw_case,
    compile_shapes={
        "decode": _DECODE.under(*SMALL_POOL),
        "decode, over 2 GiB": _DECODE,
        "decode, 64 segments": _DECODE.but(splits=64),
        "decode, fp8 cache": _DECODE.but(fp8=True),
        "decode, 64, fp16, window, sinks": _DECODE.under(*SMALL_POOL).but(
            heads=(64, 8), head_size=64, dtype="float16", window=128, sinks=True
        ),
        "decode, 256, softcap": _DECODE.but(heads=(8, 4), head_size=256, softcap=50.0),
        "decode, 192/128": _DECODE.but(heads=(64, 4), head_size=(192, 128)),
        "decode, 576/512": _LATENT,
        # https://github.com/vllm-project/vllm/pull/54013
        "decode, 576/512, fp8 cache": _LATENT.but(fp8=True),
        "verify": _DECODE.but(requests=((8, 600),) * 2, heads=(8, 1)),
        "verify, fp8 queries": _DECODE.but(
            requests=((4, 600),) * 2, heads=(8, 1), fp8_queries=True
        ),
        "prefill": _PREFILL,
        "mixed": _PREFILL.but(requests=((1, 600), (40, 600))),
        "prefill, fp16, fp8 cache": _PREFILL.under(*SMALL_POOL).but(dtype="float16", fp8=True),
        "prefill, 192/128": _PREFILL.but(head_size=(192, 128)),
        "prefill, 256": _PREFILL.but(head_size=256),
    },
    workloads=perf.WORKLOADS,
    of_model=models.cases_of,
    workloads_of_model=perf.workloads_of,
    unit_tests=[
        _UNIT_TEST,
        _UNIT_TEST.but(requests=((1, 4100),), heads=(8, 1), splits=None),
        _UNIT_TEST.but(requests=((1, 528), (5, 18), (129, 463)), heads=(4, 2), splits=1),
        _UNIT_TEST.but(requests=((4, 300), (4, 77)), dtype="float16", head_size=64, scale=1 / 8),
        _UNIT_TEST.but(window=128, splits=1),
        _UNIT_TEST.but(window=128, softcap=30.0, sinks=True),
        _UNIT_TEST.but(fp8=True, sinks=True, splits=1),
        _UNIT_TEST.but(head_size=(192, 128), page_size=64, scale=192**-0.5),
    ],
)
OPERATIONS = [ATTENTION]
