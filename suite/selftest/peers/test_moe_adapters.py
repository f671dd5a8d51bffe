"""The adapters of experts, with plain torch reading each library's layout for its kernel."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from infercts import Experts, Glu, Quantized, Scope
from infercts.backends.peers import moe
from infercts.backends.peers.aiter_ops import moe as aiter_moe
from infercts.backends.peers.flashinfer_ops import moe as flashinfer_moe
from infercts.backends.plain import experts
from infercts.protocol import Needs
from infercts.targets import target_named
from suite.common.operation import check
from suite.moe.case import GLUS, ExpertsCase
from suite.moe.operations import EXPERTS
from suite.selftest.cases.test_moe import rig_around

pytestmark = pytest.mark.selftest


def _swapped(rows):
    return rows if rows is None else torch.cat(rows.chunk(2, 1)[::-1], 1)


def cutlass_fused_moe(x, ids, weights, w1, w2, dtype, scales, bias1, bias2, *, output, **given):
    w1 = _swapped(w1.view(torch.uint8)).view(w1.dtype)
    if given["use_deepseek_fp8_block_scale"]:
        w1, w2 = (
            Quantized(w1, _swapped(scales[0]), "fp8-block"),
            Quantized(w2, scales[1], "fp8-block"),
        )
    elif scales:
        w1, w2 = (
            Quantized(w.view(torch.uint8), s.view(torch.float8_e4m3fn), "nvfp4", factor * inverse)
            for w, s, inverse, factor in [
                (w1, _swapped(scales[1]), scales[0], scales[2]),
                (w2, scales[4], scales[3], scales[5]),
            ]
        )
    glu = Glu(**{name[7:]: float(v[0]) for name, v in given.items() if name.startswith("swiglu_")})
    local = ids - given.get("ep_rank", 0) * w2.shape[0]
    layer = Experts(w1, w2, _swapped(bias1), bias2, glu)
    experts(x, layer, local.where(local < w2.shape[0], -1), weights, output)


def fused_moe(x, w1, w2, weights, ids, *, activation, quant_type, w1_scale, w2_scale, **given):
    if format := {"per_1x128": "fp8-block", "per_Token": "fp8-row", "per_1x32": "mxfp4"}.get(
        quant_type
    ):
        w1, w2 = (
            Quantized(w.view(torch.uint8) if format == "mxfp4" else w, s, format)
            for w, s in [(w1, w1_scale), (w2, w2_scale)]
        )
    glu = replace(
        Glu(1.702, 1.0) if activation == "Swiglu" else Glu(), limit=given.get("swiglu_limit")
    )
    mask, out = given.get("expert_mask"), torch.empty_like(x)
    numbers = None if mask is None else mask.cumsum(0) * mask - 1
    experts(
        x, Experts(w1, w2, given.get("bias1"), given.get("bias2"), glu, numbers), ids, weights, out
    )
    return out


def _named(*names):
    return SimpleNamespace(**{name: name for name in names})


ENTRIES = {
    "cutlass_fused_moe": cutlass_fused_moe,
    "block_scale_interleave": torch.flatten,
    "fused_moe": fused_moe,
    "shuffle_weight": lambda values: values,
    "shuffle_weight_a16w4": lambda values, *_: values,
    "shuffle_scale_a16w4": lambda scales, count, _: scales.unflatten(0, (count, -1)),
    "ActivationType": _named("Silu", "Swiglu"),
    "QuantType": _named("No", "per_1x128", "per_Token", "per_1x32"),
}
GPT_OSS = {"glu": GLUS["gpt-oss-glu"], "bias": True}


@pytest.mark.parametrize(
    ("module", "target", "format", "fields"),
    [
        (flashinfer_moe, "sm120", "16-bit", GPT_OSS),
        (flashinfer_moe, "sm120", "nvfp4", {"glu": GLUS["clamped-glu"]}),
        (flashinfer_moe, "sm90", "fp8-block", {}),
        (aiter_moe, "cdna4", "16-bit", {}),
        (aiter_moe, "cdna4", "fp8-block", {}),
        (aiter_moe, "cdna4", "mxfp4", GPT_OSS),
    ],
)
def test_layer_reaches_the_kernel_in_its_layout(monkeypatch, rig, module, target, format, fields):
    monkeypatch.setattr(module, "entry", lambda name: ENTRIES[name.rpartition(".")[2]])
    adapter = module.experts_adapter(target_named(target))
    backend = SimpleNamespace(
        experts=adapter.function, pack_experts=adapter.packer, supports={"experts": adapter.scope}
    )
    own = rig_around(rig, backend)
    for expert_map in None, "range":
        case = ExpertsCase(format=format, pattern="selector", expert_map=expert_map, **fields)
        check(own, EXPERTS, case)
    assert own.bound_used > 0


def test_gate_and_up_rows_can_take_turns():
    rows = torch.arange(6.0).view(1, 6, 1)
    layer = moe.rearranged(Experts(rows, rows, rows[..., 0]), lambda halves: halves.transpose(1, 2))
    assert layer.gate_up.flatten().tolist() == layer.gate_up_bias[0].tolist() == [0, 3, 1, 4, 2, 5]


def test_scope_leaves_a_feature_out_for_one_format_alone():
    scope = Scope(without=("bias+fp8-block",))
    assert scope.leaves_out(Needs(["bias"], formats=["fp8-block"])) == ["bias+fp8-block"]
    assert not scope.leaves_out(Needs(["bias"], formats=["mxfp4"]))
    assert not scope.leaves_out(Needs([], formats=["fp8-block"]))
