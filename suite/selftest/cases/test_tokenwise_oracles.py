"""The oracles of the per-token steps against `transformers`, whose eager roundings are legal."""

import importlib
from types import SimpleNamespace

import pytest
import torch

from reference import tokenwise as oracle
from reference.sampling import kept_counts
from suite.common.drawing import Draws
from suite.naming import named

pytestmark = [pytest.mark.selftest, pytest.mark.slow]

EAGER = ("16-bit-products",)


def model(name):
    pytest.importorskip("transformers")
    return importlib.import_module(f"transformers.models.{name}.modeling_{name}")


@pytest.fixture(params=["bfloat16", "float16"])
def normal(request):
    draws = Draws(0)
    return lambda *shape: (3 * draws.normal(*shape)).to(getattr(torch, request.param))


def assert_agrees(answer, theirs, *inputs):
    """In fp32 it is near the exact result, and in the inputs' type it is inside the bound."""
    (want, bound), dtype = answer, inputs[0].dtype
    with torch.no_grad():
        wide, eager = theirs(*(x.float() for x in inputs)), theirs(*inputs)
    torch.testing.assert_close(wide.double(), want, rtol=1e-5, atol=2e-5)
    assert eager.dtype == dtype
    assert ((eager.double() - want).abs() <= bound).all()
    assert (bound / want.abs()).nanmedian() < 1.5 * torch.finfo(dtype).eps


def with_weight(module, weight):
    module.weight = torch.nn.Parameter(weight)
    return module


@named(
    "style",
    {"llama": ("llama", 64, False), "qwen": ("qwen3_next", 16, False), "glm": ("glm", 32, True)},
)
def test_rope(normal, style):
    name, columns, interleaved = style
    x, table = normal(9, 3, 64), normal(9, columns) / 3

    def theirs(x, table):
        cos, sin = (half.repeat(1, 2)[None] for half in table.chunk(2, 1))
        return model(name).apply_rotary_pos_emb(x[None], x[None], cos, sin, unsqueeze_dim=2)[0][0]

    answer = oracle.rope(x, table, interleaved=interleaved, roundings=EAGER)
    assert_agrees(answer, theirs, x, table)


def test_inverse_rope_at_an_offset_turns_back():
    x, angle = Draws(0).normal(5, 2, 24), Draws(1).normal(5, 4)
    table, rules = torch.cat([angle.cos(), angle.sin()], 1), {"interleaved": True, "offset": 16}
    turned = oracle.rope(x.half(), table, **rules)[0]
    assert turned[..., :16].equal(x.half().double()[..., :16])
    assert (turned - x).abs()[..., 16:].mean() > 0.1
    back = oracle.rope(turned.half(), table, inverse=True, **rules)[0]
    torch.testing.assert_close(back, x, rtol=0, atol=5e-3)


@named("kind", {"llama": ("llama", "Llama", 0), "qwen": ("qwen3_next", "Qwen3Next", 1)})
def test_add_rms_norm(normal, kind):
    name, prefix, offset = kind
    x, residual, weight = normal(9, 200), normal(9, 200), normal(200)

    def theirs(x, residual, weight):
        return with_weight(getattr(model(name), f"{prefix}RMSNorm")(200, 0.5), weight)(x + residual)

    answer = oracle.add_rms_norm(x, residual, weight, 0.5, weight_offset=offset)
    assert_agrees(answer, theirs, x, residual, weight)


def test_layer_norm(normal):
    x, weight, bias = normal(9, 128) + 2, normal(128), normal(128)
    answer = oracle.add_rms_norm(x, None, weight, 0.5, centered=True, bias=bias)
    assert_agrees(answer, lambda x, *wb: torch.layer_norm(x, [128], *wb, 0.5), x, weight, bias)


@named(
    "kind",
    {"qwen": ("qwen3_next", "Qwen3Next", False), "mamba": ("mamba2", "Mamba2", True)},
)
def test_gated_norm(normal, kind):
    name, prefix, gate_first = kind
    x, gate, weight = normal(9, 2, 128), normal(9, 2, 128), normal(128)

    def theirs(x, gate, weight):
        sizes = (128, 128) if gate_first else (128,)
        module = getattr(model(name), f"{prefix}RMSNormGated")(*sizes, eps=0.5)
        return with_weight(module, weight)(x, gate)

    answer = oracle.gated_norm(x, gate, weight, 0.5, gate_first=gate_first)
    assert_agrees(answer, theirs, x, gate, weight)


@named(
    "names",
    {"silu": ("silu",) * 2, "gelu": ("gelu",) * 2, "tanh": ("gelu-tanh", "gelu_pytorch_tanh")},
)
def test_gated_activation(normal, names):
    x, curve = normal(9, 400), model("llama").ACT2FN[names[1]]
    assert_agrees(oracle.gated_activation(x, names[0]), lambda x: curve(x[:, :200]) * x[:, 200:], x)


def test_gpt_oss_activation(normal):
    x, glu = 2 * normal(9, 400), {"alpha": 1.702, "limit": 7.0}
    answer = oracle.gated_activation(x, beta=1, interleaved=True, roundings=EAGER, **glu)
    apply = model("gpt_oss").GptOssExperts._apply_gate
    assert_agrees(answer, lambda x: apply(SimpleNamespace(**glu), x), x)


@pytest.mark.parametrize(("k", "p"), [(1, 0.5), (20, 0.5), (20, 0.95), (300, 0.9), (300, 1e-6)])
def test_filter(k, p):
    warpers, logits = pytest.importorskip("transformers"), 2 * Draws(0).normal(30, 300).float()
    kept = warpers.TopPLogitsWarper(p)(None, warpers.TopKLogitsWarper(k)(None, logits)).isfinite()
    ordered = logits.sort(descending=True).values
    fewest, most = kept_counts(ordered, torch.full((30,), k), torch.full((30,), p))
    assert ((fewest <= kept.sum(1)) & (kept.sum(1) <= most)).all()
    assert (fewest == most).sum() >= 25
