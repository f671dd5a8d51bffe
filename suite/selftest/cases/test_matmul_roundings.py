"""Emulations of legal roundings pass, and those that must be declared fail until they are."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from infercts import Scope
from infercts.backends import plain
from infercts.backends.plain.blas import swizzled
from infercts.backends.plain.quantized import dequantize, new_quantized, quantize
from infercts.harness.cases.isolation import IsolatedBackend
from infercts.harness.cases.rig import CaseFailure
from infercts.targets import target_named
from reference import quantized
from suite.common.operation import check
from suite.matmul.case import MatmulCase
from suite.matmul.operations import MATMUL, QUANTIZE
from suite.matmul.quantize_case import QuantizeCase
from suite.naming import named
from suite.selftest.peers.test_matmul_adapters import unswizzled

pytestmark = pytest.mark.selftest

SMALL = MatmulCase(m=3, n=32, k=1024)
PATTERNS = "lattice", "one-hot", "noise", "positive", "ballast"


@pytest.fixture
def passes(rig_with):
    def run(operation, cases, *roundings, target=None, **functions):
        rig = rig_with("torch")
        rig.backend, rig.diagnoses = IsolatedBackend(SimpleNamespace(**functions)), False
        rig.setup.backend.scopes[operation.name] = Scope(roundings=roundings)
        rig.target = target_named(target) if target else rig.target
        if rig.machine.card:
            pytest.skip("the emulations run on the host")
        try:
            for case in cases:
                check(rig, operation, case)
        except CaseFailure as failure:
            assert "out of bounds" in str(failure)  # noqa: PT017
            return False
        return True

    return run


def cut(x, like):
    """Toward zero, to 13 fraction bits of the exponent of `like`."""
    step = (torch.frexp(like).exponent - 14).double().exp2()
    return (x / step).trunc() * step


def on_hopper(run):
    """Its fp8 instruction as MMA-Sim has it. The sum moves to fp32 after `run` columns."""

    def scaled_matmul(a, w, bias, out):
        left, right = (quantized.numbers(x.values.contiguous()) for x in (a, w))
        scales = [quantized.spread(x.scales, x.format, *x.shape) for x in (a, w)]
        total, depth = torch.zeros(out.shape), left.shape[1]
        for start in range(0, depth, run):
            narrow = torch.zeros(*out.shape, 1).double()
            for k in range(start, min(start + run, depth), 32):
                terms = torch.cat([left[:, None, k : k + 32] * right[:, k : k + 32], narrow], -1)
                exact = cut(terms, terms.abs().amax(-1, keepdim=True)).sum(-1, keepdim=True)
                narrow = cut(exact, exact)
            total += narrow[..., 0].float() * scales[0][:, start, None] * scales[1][:, start]
        out.copy_(total)

    return scaled_matmul


def each_pattern(**fields):
    return [SMALL.but(pattern=pattern, **fields) for pattern in PATTERNS]


@pytest.mark.parametrize("weights", ["fp8-row", "fp8-block"])
def test_hoppers_instruction_passes_if_each_group_moves_to_fp32(passes, weights):
    assert passes(MATMUL, each_pattern(weights=weights), scaled_matmul=on_hopper(128))


@pytest.mark.parametrize("run", [256, 2**20])
def test_sum_that_stays_narrow_must_be_declared(passes, run):
    cases = each_pattern(weights="fp8-row")
    assert not passes(MATMUL, cases, scaled_matmul=on_hopper(run))
    assert passes(MATMUL, cases, "short-accumulator", scaled_matmul=on_hopper(run))


def with_16_bit_weights(a, w, bias, out):
    narrow = replace(w, scales=w.scales.to(out.dtype).float())
    plain.scaled_matmul(a, dequantize(narrow).to(out.dtype), bias, out)


def with_16_bit_partials(a, w, bias, out):
    parts = zip(dequantize(a).split(384, 1), dequantize(w).split(384, 1), strict=True)
    out.copy_(sum((left @ right.T).to(out.dtype).float() for left, right in parts) + bias)


def with_bias_after_rounding(a, w, bias, out):
    plain.scaled_matmul(a, w, None, out)
    out += bias


def with_quantized_activations(a, w, bias, out):
    format = "fp8-group" if w.format == "fp8-block" else w.format
    whole = a.nan_to_num().abs().max().float() / (6 * 448) if format == "nvfp4" else None
    quantize(a.nan_to_num(), own := new_quantized(a, format, global_scale=whole))
    plain.scaled_matmul(own, w, bias, out)


@named(
    "kernel",
    {
        "16-bit-weights": ("16-bit-weights", with_16_bit_weights, "fp8-block"),
        "16-bit-partials": ("16-bit-partials", with_16_bit_partials, "16-bit"),
        "bias-after-rounding": ("bias-after-rounding", with_bias_after_rounding, "mxfp4"),
        **{
            f"quantized-activations-{name}": (
                "quantized-activations",
                with_quantized_activations,
                name,
            )
            for name in ("fp8-tensor", "fp8-block", "mxfp8", "mxfp4", "nvfp4")
        },
    },
)
def test_rounding_must_be_declared(passes, kernel):
    rounding, function, weights = kernel
    cases = each_pattern(weights=weights, weight_only=True, bias=True, any_scales=True)
    assert not passes(MATMUL, cases, scaled_matmul=function)
    assert passes(MATMUL, cases, rounding, scaled_matmul=function)


def test_lattice_still_judges_a_backend_that_quantises_the_activations(passes):
    def loses_a_column(a, w, bias, out):
        with_quantized_activations(a * (torch.arange(a.shape[1]) != 77), w, bias, out)

    case = SMALL.but(weights="nvfp4", weight_only=True)
    assert not passes(MATMUL, [case], "quantized-activations", scaled_matmul=loses_a_column)


@named(
    "rule",
    {
        "mxfp4-scale-nearest": ("mxfp4-scale-nearest", "mxfp4", {"mxfp4_rule": "nearest"}),
        "mxfp4-scale-down": ("mxfp4-scale-down", "mxfp4", {"mxfp4_rule": "down"}),
        "fnuz-limit-224": ("fnuz-limit-224", "fp8-row", {"fnuz": True, "limit": 224.0}),
    },
)
def test_scale_rule_must_be_declared(passes, rule):
    rounding, format, options = rule

    def by_rule(x, out):
        made = quantized.Quantizer(format, **options)(x.double().nan_to_num())
        out.values.copy_(made[0]), out.scales.copy_(made[1])

    cases = [QuantizeCase(m=9, format=format)]
    assert not passes(QUANTIZE, cases, target="cdna3", quantize=by_rule)
    assert passes(QUANTIZE, cases, rounding, target="cdna3", quantize=by_rule)
    assert not passes(QUANTIZE, cases, rounding, target="cdna3", quantize=quantize)


def test_operands_reach_the_product_as_the_hooks_packed_them(passes):
    def pack_weight(w):
        return replace(w, scales=swizzled(w.scales))

    def pack_activation(a):
        return replace(a, scales=a.scales.T.contiguous().T)

    def scaled_matmul(a, w, bias, out):
        assert a.scales.stride() == (1, len(out))
        scales = unswizzled(w.scales, out.shape[1], a.scales.shape[1])
        plain.scaled_matmul(a, replace(w, scales=scales), bias, out)

    hooks = {"pack_weight": pack_weight, "pack_activation": pack_activation}
    assert passes(MATMUL, [MatmulCase(m=5, weights="mxfp4")], scaled_matmul=scaled_matmul, **hooks)
