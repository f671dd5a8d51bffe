"""The builtin matmul's paths for cards that are not here, and its errors on bad input."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from infercts import check_kernels
from infercts.backends.plain.quantized import new_quantized
from infercts.errors import InputError
from infercts.protocol import Condition
from infercts.targets import target_named
from suite.common.operation import check
from suite.matmul.case import MatmulCase
from suite.matmul.operations import MATMUL
from suite.naming import named

pytestmark = pytest.mark.selftest


@pytest.fixture
def builtin(rig_with):
    return rig_with("builtin").backend


@pytest.mark.slow
@named("rows", {"few": 3, "some": 40, "many": 130})
@named(
    "path",
    {
        "sm120-nvfp4": ("sm120", "nvfp4"),
        "cdna4-mxfp4": ("cdna4", "mxfp4"),
        "cdna4-mxfp8": ("cdna4", "mxfp8"),
        "sm90-fp8-block": ("sm90", "fp8-block"),
        "sm90-mxfp4": ("sm90", "mxfp4"),
    },
)
def test_tiles_of_another_card(rig_with, monkeypatch, path, rows):
    """The interpreter takes that card's tiles, with block-scaled products or tensor descriptors."""
    rig, (target, weights) = rig_with("builtin"), path
    if rig.machine.card:
        pytest.skip("a card runs only its own tiles")
    from infercts.kernels.matmul import launch, tiles

    card = target_named(target)
    monkeypatch.setattr(launch, "active_card", lambda: tiles.Card(card.arch, 4, 2**18))
    check(
        rig,
        MATMUL,
        MatmulCase(m=rows, n=144, k=288, weights=weights, bias=True, off=(Condition.PADDING,)),
    )


def matrix(rows, columns, format=None, dtype=torch.bfloat16):
    x = torch.zeros(rows, columns, dtype=dtype)
    whole = torch.ones(()) if format == "nvfp4" else None
    return new_quantized(x, format, global_scale=whole) if format else x


def test_fp16_activations_stay_whole_beside_mx_weights(rig_with):
    """They become two bf16 terms, and the largest one's first term is beyond fp16."""
    rig, w = rig_with("builtin"), matrix(16, 32, "mxfp4")
    a = torch.tensor([65504, -2047, 2.0**-24], dtype=torch.float16, device=rig.device)[:, None]
    ones = torch.full_like(w.values, 0x22, device=rig.device)
    w = replace(w, values=ones, scales=torch.full_like(w.scales, 127, device=rig.device))
    rig.backend.scaled_matmul(
        torch.nn.functional.pad(a, (0, 31)), w, None, out := a.new_empty(3, 16)
    )
    assert torch.equal(out, a.expand(3, 16))


def multiply_in(format):
    from infercts.backends.builtin import scaled_matmul

    for rows in 16, 2048:
        scaled_matmul(
            matrix(rows, 512, format), matrix(2048, 512, format), None, matrix(rows, 2048)
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "format", "instruction"),
    [
        ("sm120", "nvfp4", "mxf4nvf4.block_scale"),
        ("sm120", "mxfp8", "mxf8f6f4.block_scale"),
        ("sm120", "fp8-row", "e4m3.e4m3"),
        ("cdna4", "mxfp4", "v_mfma_scale"),
        ("cdna4", "fp8-row", "f8f6f4"),
    ],
)
def test_product_asks_for_the_native_instruction(target, format, instruction):
    """A compile case fails a kernel that asks and falls back. This one fails if none asks."""
    builds = check_kernels(partial(multiply_in, format), target)
    assert [instruction in "".join(build.matrix) for build in builds] == [True, True]


A, W, OUT = matrix(4, 256, "fp8-group"), matrix(200, 256, "fp8-block"), matrix(4, 200)
NV = matrix(200, 256, "nvfp4")
FNUZ = replace(A, values=A.values.view(torch.float8_e4m3fnuz))


@named(
    "mistake",
    {
        "depth": ({"a": matrix(4, 128, "fp8-group")}, "w has k = 256, but a has 128"),
        "no-depth": ({"a": matrix(4, 0), "w": matrix(200, 0)}, "k = 0"),
        "out-shape": ({"out": matrix(4, 201)}, "out has n = 201, but w.values has 200"),
        "out-type": (
            {"a": matrix(4, 256, dtype=torch.float16)},
            "out must have dtype torch.float16",
        ),
        "bias": ({"bias": torch.zeros(4)}, "bias has n = 4, but w.values has 200"),
        "no-record": ({"w": (W.values, W.scales)}, "w must be a Quantized, not tuple"),
        "bare-fp8": ({"w": W.values}, "w must have dtype torch.float16 or torch.bfloat16"),
        "format": ({"w": replace(W, format="fp8_block")}, "did you mean 'fp8-block'"),
        "rule": ({"w": replace(W, scale_rule="ue8m0")}, "unknown scale_rule 'ue8m0'"),
        "pair": ({"w": NV}, "a in fp8-group cannot meet w in nvfp4"),
        "plain-weights": ({"w": matrix(200, 256)}, "a is fp8-group, so w must be quantised too"),
        "two-types": (
            {"a": matrix(4, 256), "w": matrix(200, 256, dtype=torch.float16)},
            "but w is",
        ),
        "two-fp8-types": ({"a": FNUZ}, "a holds torch.float8_e4m3fnuz, but w holds"),
        "scale-shape": ({"a": replace(A, scales=A.scales.T)}, r"shape \[2, 4\].* need \[4, 2\]"),
        "scale-type": ({"w": replace(W, scales=W.scales.half())}, "w.scales must have dtype"),
        "no-scales": ({"w": replace(W, scales=None)}, "w.scales must be a tensor, not NoneType"),
        "part-of-a-block": ({"w": matrix(200, 48, "mxfp4"), "a": matrix(4, 48)}, "multiple of 32"),
        "no-global-scale": ({"w": replace(NV, global_scale=None)}, "global_scale must be a tensor"),
        "stray-global-scale": ({"w": replace(W, global_scale=torch.ones(()))}, "only nvfp4 takes"),
        "device": ({"out": OUT.to("meta")}, "out is on meta, but a.values is on cpu"),
        "in-place": ({"a": OUT, "w": matrix(200, 200)}, "out cannot be a"),
    },
)
def test_bad_product_is_refused(builtin, mistake):
    changes, message = mistake
    with pytest.raises(InputError, match=message):
        builtin.scaled_matmul(**{"a": A, "w": W, "bias": None, "out": OUT} | changes)


@named(
    "mistake",
    {
        "fp32": (torch.zeros(4, 256), A, "x must have dtype torch.float16 or torch.bfloat16"),
        "rows": (matrix(5, 256), A, "out.values has m = 4, but x has 5"),
        "given": (matrix(4, 256), replace(A, scale_rule="given"), "only the scale of fp8-tensor"),
        "plain-out": (matrix(4, 256), matrix(4, 256), "out must be a Quantized"),
    },
)
def test_bad_quantisation_is_refused(builtin, mistake):
    x, out, message = mistake
    with pytest.raises(InputError, match=message):
        builtin.quantize(x, out)
