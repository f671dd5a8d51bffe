"""What the builtin kernels do on Hopper alone gives the same bits as their portable twins."""

from unittest.mock import patch

import pytest
import torch

from infercts.harness.cases.checks import assert_identical
from infercts.harness.cases.stage import Stage
from infercts.protocol import Scope
from infercts.results.records import Outcome
from suite.attention.case import AttentionCase
from suite.attention.operations import ATTENTION
from suite.common.case import Context
from suite.delta.case import RuleCase
from suite.delta.operations import DELTA_RULE
from suite.indexer.case import IndexerCase
from suite.indexer.operations import K_STORE, LOGITS
from suite.indexer.operations import QUANTIZE as MXFP4_QUANTIZE
from suite.indexer.quantize import SPECIAL
from suite.indexer.quantize import QuantizeCase as Mxfp4Case
from suite.indexer.vectors import StoreCase
from suite.latent.case import DenseCase, SparseCase
from suite.latent.operations import DENSE, SPARSE
from suite.matmul.case import MatmulCase
from suite.matmul.operations import MATMUL, QUANTIZE
from suite.matmul.quantize_case import QuantizeCase
from suite.moe.case import ExpertsCase
from suite.moe.operations import EXPERTS
from suite.moe.test_sizes import FILLING
from suite.naming import named

pytestmark = [pytest.mark.platform, pytest.mark.silicon, pytest.mark.sm90]


@pytest.fixture
def builtin(rig, probes):
    from infercts.backends import builtin
    from infercts.kernels import hopper

    if not hopper.is_active():
        rig.skip(Outcome.NOT_APPLICABLE, "the card is no Hopper")
    return builtin


def assert_twins_agree(rig, builtin, operation, case, name):
    context = Context(builtin, Scope(), rig.target)
    steps = operation.steps_of(case.settled(context), rig.seed, context)

    def result():
        stage = Stage(frozenset(), rig.device, rig.seed)
        (step,) = steps(stage)
        plan = step.plan()
        for _ in range(3):  # each launch begins while the last one runs
            step.launch(plan)
        return stage.read(name).contiguous().view(torch.uint8)

    on_hopper = result()
    with patch("infercts.kernels.hopper.is_active", lambda: False):
        assert_identical(name, on_hopper, result())


@pytest.mark.parametrize("pattern", ["noise", "wide", "extremes"])
def test_fp4_unpacking(rig, builtin, pattern):
    case = IndexerCase(requests=((4, 3000), (4, 70)), pattern=pattern, fp4_dot="unpacked")
    assert_twins_agree(rig, builtin, LOGITS, case, "logits 0")


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_fp4_unpacking_of_experts(rig, builtin, format):
    for tokens in 1, 20:  # few tokens have kernels of their own
        case = ExpertsCase(tokens=tokens, format=format, pattern="selector")
        assert_twins_agree(rig, builtin, EXPERTS, case, "out")


@pytest.mark.parametrize("format", ["16-bit", "fp8-block", "mxfp4", "nvfp4"])
@named("case", FILLING)
def test_tiles_of_experts_in_turn(rig, builtin, case, format):
    case = case.but(format=format, pattern="normal", bias=True)
    assert_twins_agree(rig, builtin, EXPERTS, case, "out")


@pytest.mark.parametrize("rows", [3, 100, 2050])
def test_matmul_tiles(rig, builtin, rows):
    case = MatmulCase(m=rows, n=2112, k=1152, pattern="noise", any_scales=True)
    assert_twins_agree(rig, builtin, MATMUL, case, "out")


@pytest.mark.parametrize("rows", [16, 32, 64, 128, 192, 256])
def test_matmul_blocks(rig, builtin, rows):
    """Each tile, with ragged edges and several tiles for a program.

    Under 64 rows the warps share K, which rounds differently. So there the input has exact sums.
    """
    from infercts.kernels.matmul import hopper_launch

    case = MatmulCase(m=300, n=9000, k=35 * 128, bias=True)
    if rows >= 64:
        case = case.but(pattern="noise", any_scales=True)
    tiles = [tile for tile in hopper_launch.TILES if tile.rows == rows]
    assert tiles
    for tile in tiles:
        with patch.object(hopper_launch, "TILES", [tile]):
            assert_twins_agree(rig, builtin, MATMUL, case, "out")


@pytest.mark.parametrize("inputs", SPECIAL)
def test_fp4_packing(rig, builtin, inputs):
    case = Mxfp4Case(inputs=inputs, dtype="bfloat16", shape=(128,))
    assert_twins_agree(rig, builtin, MXFP4_QUANTIZE, case, "values")


def test_prefetches_of_the_fp4_quantiser(rig, builtin):
    case = QuantizeCase(m=300, k=7184, format="nvfp4")
    assert_twins_agree(rig, builtin, QUANTIZE, case, "values")


@pytest.mark.parametrize("turns", ["last-pairs", "first-halves"])
def test_prefetches_of_the_k_store(rig, builtin, turns):
    case = StoreCase(requests=((70, 70), (9, 130)), turns=turns)
    assert_twins_agree(rig, builtin, K_STORE, case, "cache 0")


@pytest.mark.parametrize(("step", "new_tokens"), [("decode", 1), ("verify", 4)])
def test_prefetches_of_the_delta_rule(rig, builtin, step, new_tokens):
    case = RuleCase(requests=((new_tokens, 7), (1, 3)), step=step)
    assert_twins_agree(rig, builtin, DELTA_RULE, case, "state")


def test_overlapped_launches(rig, builtin):
    case = AttentionCase(requests=((1, 9000), (1, 700)), pattern="noise")
    assert_twins_agree(rig, builtin, ATTENTION, case, "out")


@named(
    "case",
    {
        "mixed": AttentionCase(requests=((300, 300), (1, 2000), (70, 1500))),
        "verify": AttentionCase(requests=((12, 3000), (9, 500)), window=1000, softcap=20.0),
        "many-jobs": AttentionCase(requests=((300, 300), (1, 900), (70, 90), (200, 210)), units=4),
        "mixed-fp8": AttentionCase(requests=((300, 300), (1, 2000), (70, 1500)), fp8=True),
        "fp8": AttentionCase(requests=((1, 3000), (4, 70)), fp8=True),
        "subnormal-fp8": AttentionCase(requests=((1, 3000),), fp8=True, descales=(256.0, 1e3)),
    },
)
def test_attention_loops(rig, builtin, case):
    assert_twins_agree(rig, builtin, ATTENTION, case.but(pattern="noise"), "out")


@pytest.mark.parametrize("cache", ["k_cache", "v_cache"])
@pytest.mark.parametrize("new_tokens", [1, 70])
def test_widened_fp8_keeps_nan(rig, builtin, cache, new_tokens):
    case = AttentionCase(requests=((new_tokens, 1500),), fp8=True, dtype="bfloat16")
    context = Context(builtin, Scope(), rig.target)
    stage = Stage(frozenset(), rig.device, rig.seed)
    (step,) = ATTENTION.steps_of(case.settled(context), rig.seed, context)(stage)
    getattr(step, cache).view(torch.uint8)[:, 5, :, 3] = 0x7F  # one element of a key in each page
    step.launch(step.plan())
    is_nan = stage.read("out").isnan()
    reached = torch.arange(is_nan.shape[2]) == 3 if cache == "v_cache" else torch.tensor(True)
    assert torch.equal(is_nan.cpu(), reached.expand_as(is_nan))


@named(
    "row",
    {
        "dense": (DENSE, DenseCase(requests=((3, 3000), (1, 70)), heads=40, units=7)),
        "v4": (SPARSE, SparseCase(lengths=(128, 9), second=(500, 70), heads=64, units=4)),
    },
)
def test_latent_loops(rig, builtin, row):
    operation, case = row
    assert_twins_agree(rig, builtin, operation, case.but(pattern="noise"), "out")
