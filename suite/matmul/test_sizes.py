"""Tuned kernels go wrong at one size or one count of tiles, so these cases try many."""

import pytest

from infercts.protocol import Condition
from suite.common.case import CONTIGUOUS
from suite.common.operation import check, context_of
from suite.matmul.case import EVERY_FORMAT
from suite.matmul.case import MatmulCase as Case
from suite.matmul.operations import MATMUL
from suite.matmul.test_product import allows, each_format
from suite.naming import named

pytestmark = pytest.mark.matmul

# A sweep has too many calls for a graph of each, and its every row counts.
SWEPT = (Condition.GRAPH, Condition.PADDING, Condition.HUGE_OFFSETS)
# The sizes for which engines capture graphs or keep tuned tiles, and sizes between those.
WHOLE_ROWS = (*range(1, 9), *range(16, 257, 8), *range(288, 513, 32), 640, 768, 896)
WHOLE_ROWS += (*range(1024, 4097, 512), 5120, 6144, 8192, 16_384)
RAGGED_ROWS = (1, 2, 3, 5, *range(9, 18), 20, 31, 33, 47, 63, 65, 90, 127, 129, 150, 191, 193)
RAGGED_ROWS += (255, 257, 383, 385, 511, 513, 700, 1023, 1025, 1500, 2047, 2049, 3001, 4097, 8193)


def sweep(rig, shapes, *, interpreted, **fields):
    """An N or K of 0 stands for the usual one. The interpreter takes only the first few shapes."""
    (m, n, k), *later = shapes
    case = Case(m=m, n=n or None, k=k or None, then=tuple(later), **{"off": SWEPT} | fields)
    check(rig, MATMUL, case, smaller=case.but(then=case.then[: interpreted - 1]))


@each_format
def test_whole_rows(rig, formats):
    """https://github.com/flashinfer-ai/flashinfer/issues/3398: zeros at M = 3072 alone."""
    shapes = [(m, 128, 256) for m in WHOLE_ROWS]
    sweep(rig, shapes, interpreted=2, off=(*SWEPT, *CONTIGUOUS), **formats)


@each_format
def test_ragged_rows(rig, formats):
    extras = {"bias": allows(rig, "bias"), "any_scales": allows(rig, "any-scales")}
    sweep(rig, [(m, 0, 0) for m in RAGGED_ROWS], interpreted=1, **extras, **formats)


@each_format
def test_widths_and_depths(rig, formats):
    """From less than one tile to more than any pipeline has stages, with every remainder."""
    widths = (128, 8, 16, 32, 48, 64, 80, 96, 160, 192, 256, 320, 360, 384, 640, 1, 3, 129, 1001)
    depths = (16, 32, 64, 96, 128, 160, 192, 320, 384, 512, 640, 768, 896, 1056, 1280, 1408, 4352)
    shapes = [(m, n, 256) for n in widths for m in ((4, 150) if n % 16 == 0 else (4,))]
    shapes += [(m, 192, k) for k in depths for m in (1, 150)] + [(m, 64, 12_800) for m in (1, 24)]
    sweep(rig, shapes, interpreted=3, bias=allows(rig, "bias"), **formats)


@pytest.mark.silicon
@pytest.mark.parametrize("rows", [13, 30, 100, 1100])
def test_whole_blocks(rig, rows):
    """Tuned kernels often take only a K of whole blocks. Here they meet every condition."""
    extras = {"bias": allows(rig, "bias"), "any_scales": allows(rig, "any-scales")}
    check(rig, MATMUL, Case(m=rows, n=4160, k=1408, **extras, **EVERY_FORMAT["fp8-block"]))


_MAIN = "16-bit", "fp8-row", "fp8-block", "mxfp8", "mxfp4", "nvfp4", "weight-only-mxfp4"
main_formats = named("formats", {name: EVERY_FORMAT[name] for name in _MAIN})


@main_formats
def test_many_tiles(rig, formats):
    """More tiles than compute units, in a number that no group of them divides.

    https://github.com/ROCm/aiter/pull/3445: 16 of 333 tiles were never launched.
    """
    check(rig, MATMUL, Case(m=9382, n=2112, k=128, off=(*SWEPT, *CONTIGUOUS), **formats))


@main_formats
def test_long_sides(rig, formats):
    """Beyond 16 bits, and beyond what one side of a grid may be; and a very long sum."""
    shapes = (70_001, 16, 32), (3, 70_016, 32), (2, 64, 53_248), (40, 64, 18_432)
    sweep(rig, shapes, interpreted=1, **formats)


@named("sizes", {"absorb-q": (128, 512, 128), "absorb-v": (128, 128, 512), "few": (5, 256, 192)})
def test_batches(rig, sizes):
    batch, n, k = sizes
    case = Case(m=2, n=n, k=k, batch=batch, then=((19, 0, 0),), then_on_gpu=(300,), far="a")
    check(rig, MATMUL, case.but(off=(Condition.HUGE_OFFSETS,) * (batch > 5)))


# N and K of real layers on one of the cards that usually share them, and their usual formats.
_DEEPSEEK = "fp8-block", "mxfp4", "nvfp4", "fp8-row", "16-bit"
_LAYERS = {
    "deepseek-attention": (
        _DEEPSEEK,
        [(2112, 7168), (3072, 1536), (4096, 512), (7168, 2048), (576, 7168), (8192, 1536)],
    ),
    "deepseek-mlp": (
        _DEEPSEEK,
        [(7168, 2304), (4608, 7168), (512, 7168), (7168, 256), (256, 7168)],
    ),
    "deepseek-v4": (
        ("mxfp8", "fp8-block"),
        [(1792, 5120), (4096, 1280), (5120, 1024), (5120, 288)],
    ),
    "gpt-oss": (
        ("16-bit", "weight-only-mxfp4", "mxfp4"),
        [(5120, 2880), (2880, 4096), (128, 2880), (2880, 512), (2880, 2880)],
    ),
    "llama": (
        ("fp8-tensor", "fp8-row", "nvfp4", "weight-only-nvfp4", "weight-only-fp8-row", "16-bit"),
        [(6144, 4096), (4096, 4096), (1280, 8192), (8192, 1024), (1024, 14_336)],
    ),
    "qwen": (
        ("fp8-block", "nvfp4", "weight-only-fp8-block"),
        [(12_288, 2048), (64, 2048), (2048, 512), (5120, 3200), (2560, 5120)],
    ),
}
_LAYER_ROWS = 16, 33, 64, 128, 200, 512, 2048  # of which a CPU takes two, besides a decode step
_REPORTED = (7168, 2304), (2112, 7168)  # these get more
_SMALL_LAYER = 5 * 10**6


@named(
    "layers",
    {
        f"{model}-{name}": (EVERY_FORMAT[name], sizes)
        for model, (names, sizes) in _LAYERS.items()
        for name in names
    },
)
def test_real_layers(rig, layers):
    """https://github.com/ROCm/aiter/issues/2656 and https://github.com/sgl-project/sglang/pull/20840
    were each wrong at N = 7168, K = 2304 alone.
    """
    formats, sizes = layers
    for number, (n, k) in enumerate(sizes):
        on_host = [(16, 33)[number % 2], 200 if n * k < _SMALL_LAYER else (64, 128)[number % 2]]
        if (n, k) in _REPORTED and formats["weights"] in ("fp8-block", "mxfp4"):
            on_host = _LAYER_ROWS[:-1]
        case = Case(m=1 + 3 * (number % 2), n=n, k=k, off=(*SWEPT, *CONTIGUOUS), **formats)
        case = case.but(
            bias=number % 3 == 2 and allows(rig, "bias"),
            then=tuple((m, n, k) for m in on_host),
            then_on_gpu=tuple(m for m in _LAYER_ROWS if m not in on_host),
        )
        if number == 0 or MATMUL.fits(case, context_of(rig, MATMUL.name)):
            check(rig, MATMUL, case)


@pytest.mark.silicon
@named("formats", {name: EVERY_FORMAT[name] for name in ("16-bit", "fp8-block")})
def test_weights_past_4_gib(rig, formats):
    """Contiguous, for kernels that take nothing else. Every case's strided weights reach as far."""
    n = 2**32 // 8192 // (2 if formats["weights"] == "16-bit" else 1) + 256
    check(
        rig, MATMUL, Case(m=3, n=n, k=8192, then_on_gpu=(40,), off=(*SWEPT, *CONTIGUOUS), **formats)
    )
