"""The oracle of the block formats and their product, against other people's implementations."""

from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch

from infercts import Quantized
from infercts.backends.plain.quantized import dequantize, new_quantized, quantize
from infercts.protocol.matmul import FORMATS
from reference import quantized
from reference.matmul import Arithmetic
from suite.common.drawing import Draws
from suite.matmul.problem import judge_any
from suite.matmul.quantize import judge

pytestmark = pytest.mark.selftest


def noise(*shape):
    draws = Draws(0)
    return (draws.normal(*shape) * draws.uniform(-6, 6, *shape[:-1], 1).exp2()).bfloat16()


@pytest.mark.slow
def test_mxfp4_means_what_transformers_reads():
    outside = pytest.importorskip("transformers.integrations.mxfp4")
    draws = Draws(0)
    values, scales = draws.bytes(0, 256, 2, 9, 48), draws.bytes(100, 150, 2, 9, 3)
    theirs = outside.convert_moe_packed_tensors(
        values.view(2, 9, 3, 16), scales, dtype=torch.float32
    )
    assert torch.equal(quantized.dequantize(values, scales, "mxfp4"), theirs.mT.double())


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["amax", "power-of-two"])
@pytest.mark.parametrize("format", ["fp8-block", "fp8-group"])
def test_quantiser_of_transformers_passes(format, rule):
    outside = pytest.importorskip("transformers.integrations.finegrained_fp8")
    is_even, x = rule == "power-of-two", noise(256, 384)
    settings = SimpleNamespace(
        weight_block_size=quantized.BLOCKS[format], scale_fmt="ue8m0" if is_even else "float"
    )
    made = outside.Fp8Quantize(SimpleNamespace(quantization_config=settings)).convert({"w": x})
    theirs = Quantized(made["w"], made["w_scale_inv"].float(), format, None, rule)
    judge(quantized.Quantizer(format, power_of_two=is_even), x, theirs)


def test_mxfp4_scale_that_rounds_down_is_that_of_gguf():
    x, kind = Draws(0).normal(20, 96).float(), gguf.GGMLQuantizationType.MXFP4
    theirs = gguf.dequantize(gguf.quantize(x.numpy(), kind), kind)
    assert np.array_equal(
        quantized.Quantizer("mxfp4", mxfp4_rule="down").round_trip(x.double()), theirs
    )


def test_nvfp4_means_what_gguf_reads():
    """gguf keeps a block's first 8 elements in the low nibbles, and four blocks' scales first."""
    draws = Draws(0)
    codes, scales = draws.bytes(0, 16, 50, 4, 16), draws.bytes(0, 0x7F, 50, 4)
    blocks = torch.cat([scales, (codes[..., :8] | codes[..., 8:] << 4).flatten(1)], 1)
    theirs = gguf.dequantize(blocks.numpy(), gguf.GGMLQuantizationType.NVFP4)
    values = (codes[..., 0::2] | codes[..., 1::2] << 4).flatten(1)
    ours = quantized.dequantize(
        values, scales.view(torch.float8_e4m3fn), "nvfp4", torch.tensor(4.0)
    )
    assert np.array_equal(ours, 4 * theirs)


def test_product_of_torch_passes():
    a, w = (quantized.Quantizer("fp8-tensor")(noise(rows, 256).double()) for rows in (16, 48))
    bias = noise(48, 1)[:, 0].float()
    theirs = torch._scaled_mm(a[0], w[0].T, a[1], w[1], bias, out_dtype=torch.float32)
    how = Arithmetic("fp8-tensor", "fp8-tensor", torch.bfloat16, torch.float32, is_narrow=True)
    operands = (quantized.dequantize(*x, "fp8-tensor") for x in (a, w))
    assert 0 < judge_any(*operands, bias.double(), theirs, how) < 1


@pytest.mark.parametrize("format", FORMATS)
def test_codecs_take_leading_dimensions(format):
    x, whole = noise(2, 3, 130, 160), Draws(1).uniform(0.1, 1, 2, 3).float()
    made = new_quantized(x, format, global_scale=whole if format == "nvfp4" else None)
    quantize(x, made)
    one = made.select((1, 2))
    judge(quantized.Quantizer(format), x[1, 2], one)
    numbers = quantized.dequantize(made.values, made.scales, format, made.global_scale)
    assert torch.allclose(dequantize(one).double(), numbers[1, 2], rtol=2**-22, atol=0)
