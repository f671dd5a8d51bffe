"""Sweeps of each size, since tuned kernels go wrong at one tile count; and real models' sizes."""

import pytest

from infercts.protocol import Condition
from suite.common.case import CONTIGUOUS
from suite.common.operation import Scenario, check, context_of, one_step
from suite.moe.case import GLUS
from suite.moe.case import ExpertsCase as Case
from suite.moe.operations import EXPERTS
from suite.moe.perf import TimedExperts, dense_case
from suite.moe.test_experts import MAIN_FORMATS, each_main_format
from suite.naming import named

pytestmark = pytest.mark.moe

# With no padding, the sizes are exactly those named.
EXACT = Case(off=(*CONTIGUOUS, Condition.PADDING, Condition.GRAPH))
SMALL = EXACT.but(hidden=128, width=128)
GPT_OSS = {"glu": GLUS["gpt-oss-glu"], "bias": True}
V4 = {"glu": GLUS["clamped-glu"]}


def around(*counts):
    return tuple(count + offset for count in counts for offset in (-1, 0, 1))


FILLING = {
    name: EXACT.but(hidden=160, width=416, counts=counts)
    for name, counts in {
        "short": (0, 1, *around(16, 32, 48, 64, 96), 200, *[3] * 22),
        "long": (0, 1, *around(64, 128, 144, 160, 256, 288), 600),
    }.items()
}


def check_those_in_scope(rig, cases):
    context = context_of(rig, EXPERTS.name)
    for case in [case for case in cases if EXPERTS.fits(case, context)] or cases[:1]:
        check(rig, EXPERTS, case, large=True)


@each_main_format
@named(
    "counts",
    {
        "1-to-130": tuple(range(1, 131)),
        "to-1025": around(160, 192, 256, 320, 384, 512, 640, 768, 1024),
        "to-8193": (1536, *around(2048), 3072, 4096, 4097, 6144, 8192, 8193),
    },
)
def test_tokens(rig, counts, format):
    """Zeros at 3,072 rows alone: https://github.com/flashinfer-ai/flashinfer/issues/3398"""
    case = SMALL.but(format=format, experts=8, tokens=counts[-1], prefixes=counts[:-1])
    check(rig, EXPERTS, case)


@each_main_format
@named(
    "counts",
    {
        "few": (1, 0, *around(16), 0),
        "some": (0, 1, *around(32, 48, 64), 0, 0),
        "many": (*around(80, 96, 128, 144, 160, 256, 288), 0, 1, 1025),
        "one-takes-all": (0, 0, 0, 0, 0, 530, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0),
    },
)
def test_rows_of_each_expert(rig, counts, format):
    check(rig, EXPERTS, SMALL.but(format=format, counts=counts))


@each_main_format
@named("case", FILLING)
def test_more_tiles_than_compute_units(rig, case, format):
    """A program that takes several tiles in turn must leave nothing of one in the next."""
    has_bias = not {"bias", f"bias+{format}"} & set(rig.scope("experts").without)
    check(rig, EXPERTS, case.but(format=format, bias=has_bias))


@pytest.mark.parametrize("format", ["16-bit", "fp8-row", "mxfp4"])
@pytest.mark.parametrize("load", ["skewed", "elsewhere"])
def test_large_layer_as_an_engine_hands_it_over(rig, load, format):
    """With strides, padding rows and a graph. One card's share may also be nothing."""
    case = Case(tokens=300, experts=24, chosen=4, hidden=160, width=416, expert_map="range")
    check(rig, EXPERTS, case.but(format=format, load=load, dtype="float16"))


@each_main_format
@pytest.mark.parametrize("size", ["hidden", "width"])
def test_each_multiple_of_32(rig, size, format):
    """Wrong unless a multiple of 256: https://github.com/ROCm/aiter/pull/5232"""
    case = SMALL.but(format=format, experts=2, tokens=40, prefixes=(2,))
    sizes = *range(32, 800, 32), 896, 1024, 1152, 1280, 1408, 1536
    check_those_in_scope(rig, [case.but(**{size: n}) for n in sizes])


@pytest.mark.parametrize(
    ("format", "hidden", "width"),
    [
        ("16-bit", 1, 1),
        ("16-bit", 71, 45),
        ("16-bit", 136, 360),
        ("fp8-block", 200, 72),
        ("fp8-row", 131, 7),
        ("nvfp4", 48, 176),
    ],
)
def test_ragged(rig, format, hidden, width):
    check(rig, EXPERTS, Case(format=format, hidden=hidden, width=width, off=CONTIGUOUS))


def test_each_count_of_choices(rig):
    case = SMALL.but(experts=17, tokens=9)
    check_those_in_scope(rig, [case.but(chosen=n) for n in range(1, 17)])


@pytest.mark.parametrize(
    ("experts", "chosen", "format"),
    [
        (128, 4, "mxfp4"),
        (256, 8, "fp8-block"),
        (257, 9, "fp8-block"),  # with a shared expert among them
        (384, 6, "mxfp4"),
        (512, 10, "16-bit"),
        (512, 10, "nvfp4"),
        (1030, 8, "16-bit"),
    ],
)
def test_real_counts(rig, experts, chosen, format):
    case = SMALL.but(experts=experts, live=min(experts, 400), chosen=chosen, format=format)
    check(rig, EXPERTS, case.but(tokens=1100, prefixes=(1, 8, 64)))


WIDTHS = {
    "deepseek-v3.2": (7168, 2048, "fp8-block", {}),
    "deepseek-v3.2-tp8": (7168, 256, "fp8-block", {}),
    "deepseek-v3.2-nvfp4-tp4": (7168, 512, "nvfp4", {}),
    "deepseek-v4.1": (5120, 2304, "mxfp4", V4),
    "deepseek-v4.1-tp8": (5120, 288, "mxfp4", V4),
    "glm-5-tp8": (6144, 256, "16-bit", {}),
    "gpt-oss": (2880, 2880, "mxfp4", GPT_OSS),
    "gpt-oss-tp8": (2880, 360, "mxfp4", GPT_OSS),
    "gpt-oss-bf16-tp8": (2880, 360, "16-bit", GPT_OSS),
    "qwen3-30b": (2048, 768, "fp8-block", {}),
    "qwen3.5-397b": (4096, 1024, "nvfp4", {}),
    "qwen3.6": (2048, 512, "16-bit", {}),
}


@named("model", WIDTHS)
def test_real_widths(rig, model):
    hidden, width, format, fields = model
    experts = 1 if hidden * width > 2**22 else 2
    case = EXACT.but(hidden=hidden, width=width, format=format, experts=experts, chosen=experts)
    check(rig, EXPERTS, case.but(tokens=300, prefixes=(1, 33), **fields))


@pytest.mark.parametrize(
    ("format", "first_expert"), list(zip(MAIN_FORMATS[:3], (255, 511, 511), strict=True))
)
def test_contiguous_weights_past_4_gib(rig, format, first_expert):
    """The first expert ends at 4 GiB. FP4 is copied, so there it is 2^32 elements."""
    case = EXACT.but(format=format, first_expert=first_expert, experts=2, hidden=4096, width=1024)
    check(rig, EXPERTS, case)


def test_pairs_past_16_bits(rig):
    """Engines also cut a batch into chunks of 32,768 or 65,536 tokens."""
    check(rig, EXPERTS, SMALL.but(tokens=66_000))


@pytest.mark.silicon
def test_scratch_past_31_bits(rig):
    """A row of results for each choice of each token is more than 2^31 elements."""
    scenario = Scenario(name="experts", problem=lambda case, *_: case, steps=one_step(TimedExperts))
    case = dense_case(tokens=33_000, experts=8, chosen=8, hidden=8192, width=128)
    check(rig, scenario, case.under())
