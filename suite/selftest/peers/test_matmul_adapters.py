"""The calls that only a card can run: torch's fused products, and other libraries' entry points."""

import ast
import inspect
import os
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from infercts import Quantized
from infercts.backends.peers import matmul as shared
from infercts.backends.peers.aiter_ops import matmul as aiter
from infercts.backends.peers.flashinfer_ops import matmul as flashinfer
from infercts.backends.peers.vllm_ops import matmul as vllm
from infercts.backends.plain import blas
from infercts.backends.plain.quantized import dequantize, new_quantized
from infercts.harness.cases.isolation import IsolatedBackend
from infercts.targets import target_named
from suite.common.operation import check
from suite.matmul.case import MatmulCase
from suite.matmul.operations import MATMUL
from suite.naming import named
from suite.selftest.peers.stand_ins import PEERS_VARIABLE

pytestmark = pytest.mark.selftest


def unswizzled(scales, rows, columns):
    row, column = torch.arange(rows)[:, None], torch.arange(columns)
    tile = row // 128 * -(-columns // 4) + column // 4
    return scales.flatten()[tile * 512 + row % 32 * 16 + row // 32 % 4 * 4 + column % 4]


def scaled_mm(a, b, left, right, bias, out_dtype):
    """With the layouts that torch's own demands on a GPU."""
    assert a.is_contiguous() and b.T.is_contiguous()  # noqa: PT018
    if left.dtype != torch.float32:
        is_nv = left.dtype == torch.float8_e4m3fn
        kinds = ("nvfp4", torch.uint8, left.dtype) if is_nv else ("mxfp8", a.dtype, torch.uint8)
        blocks, whole = a.shape[1] // (8 if is_nv else 32), torch.ones(()) if is_nv else None
        operands = [
            Quantized(
                x.view(kinds[1]), unswizzled(s.view(kinds[2]), len(x), blocks), kinds[0], whole
            )
            for x, s in ((a, left), (b.T, right))
        ]
    elif left.shape[1] > 1:
        assert left.stride() == (1, len(a)) and right.T.is_contiguous()  # noqa: PT018
        assert len(a) % 4 == len(right) % 4 == 0
        operands = Quantized(a, left, "fp8-group"), Quantized(b.T, right.T, "fp8-block")
    else:
        assert (left.shape, right.shape) in [((1, 1), (1, 1)), ((len(a), 1), (1, b.shape[1]))]
        operands = Quantized(a, left, "fp8-row"), Quantized(b.T, right.T, "fp8-row")
    total = dequantize(operands[0]) @ dequantize(operands[1]).T
    return (total if bias is None else total + bias).to(out_dtype)


@pytest.mark.parametrize(
    ("capability", "weights", "activations"),
    [
        ((9, 0), "fp8-tensor", None),
        ((9, 0), "fp8-tensor", "fp8-row"),
        ((9, 0), "fp8-block", None),
        ((12, 0), "mxfp8", None),
        ((12, 0), "nvfp4", None),
    ],
)
def test_torch_hands_cublas_its_layouts(rig_with, monkeypatch, capability, weights, activations):
    rig = rig_with("torch")
    if rig.machine.card:
        pytest.skip("a card has the real operation")
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.version, "cuda", "13.0")

    def scaled_matmul(a, w, bias, out):
        out.copy_(blas.fused_product(a, w, bias, out.dtype))

    rig.backend = IsolatedBackend(SimpleNamespace(scaled_matmul=scaled_matmul))
    check(rig, MATMUL, MatmulCase(m=5, k=512, weights=weights, activations=activations, bias=True))


def signature_in_source(dotted):
    """FlashInfer exports its functions from the top of its package."""
    folder, (*module, name) = Path(os.environ[PEERS_VARIABLE]), dotted.split(".")
    if not (folder / module[0]).exists():
        pytest.skip(f"{PEERS_VARIABLE} holds no {module[0]}")
    paths = [folder.joinpath(*module).with_suffix(".py")]
    if module == ["flashinfer"]:
        paths = [
            folder / "flashinfer/gemm/gemm_base.py",
            *folder.glob("flashinfer/quantization/fp*.py"),
        ]
    sources = (text for text in map(Path.read_text, paths) if f"\ndef {name}(" in text)
    (node,) = (x for x in ast.parse(next(sources)).body if getattr(x, "name", None) == name)
    node.body, node.decorator_list, node.returns = [ast.Pass()], [], None
    for argument in ast.walk(node.args):
        argument.annotation = None
    node.args.defaults = [ast.Constant(None)] * len(node.args.defaults)
    node.args.kw_defaults = [x and ast.Constant(None) for x in node.args.kw_defaults]
    exec(ast.unparse(node), defined := {})
    return inspect.signature(defined[name])


_SM120 = target_named("sm120")


@pytest.mark.slow
@pytest.mark.skipif(PEERS_VARIABLE not in os.environ, reason=f"{PEERS_VARIABLE} is not set")
@named(
    "library",
    {
        "vllm": (vllm, [vllm.triton_adapter()]),
        "vllm-cuda": (vllm, [vllm.cutlass_adapter(_SM120), vllm.quantize_adapter(_SM120)]),
        "vllm-deepgemm": (vllm, [vllm.deepgemm_adapter(_SM120)]),
        "flashinfer": (flashinfer, flashinfer.adapters(_SM120)),
        "aiter": (aiter, aiter.adapters(has_fp4=True)),
    },
)
def test_calls_fit_the_signatures(monkeypatch, library):
    (module, adapters), called = library, set()

    def entry(name):
        def call(*arguments, **keywords):
            signature_in_source(name).bind(*arguments, **keywords)
            called.add(name)
            return MagicMock(__iter__=lambda _: iter([None, None]))

        return call

    monkeypatch.setattr(module, "entry", entry)
    monkeypatch.setattr(shared, "fill", lambda *_: None)
    x = torch.zeros(128, 128, dtype=torch.bfloat16)
    for adapter in adapters:
        for format in adapter.scope.formats:
            whole = torch.ones(()) if format == "nvfp4" else None
            made = x if format == "16-bit" else new_quantized(x, format, global_scale=whole)
            if adapter.function.__name__ == "quantize":
                for rule in ("amax", "given")[: 1 + (format == "fp8-tensor")]:
                    adapter.function(x, Quantized(made.values, made.scales, format, whole, rule))
                continue
            for hook in filter(None, (adapter.packer, *adapter.more_hooks)):
                hook(made)
            adapter.function(made, made, None, x)
    assert called == {name for adapter in adapters for name in adapter.calls}
