"""The latent oracles agree with `transformers`, and their bounds allow what they should."""

import struct
from types import SimpleNamespace

import pytest
import torch

from infercts.harness.cases.checks import Mismatch
from infercts.harness.cases.rig import CaseFailure
from reference import latent, latent_cache
from suite.common.drawing import Draws
from suite.common.operation import check
from suite.latent.case import DenseCase, SparseCase
from suite.latent.checks import assert_answer
from suite.latent.operations import DENSE, SPARSE
from suite.naming import named
from suite.selftest.backends import rounding_latent
from suite.selftest.backends.rounding_latent import ROUNDINGS, LosesOneKey, Rounding

pytestmark = pytest.mark.selftest


@pytest.mark.slow
def test_dense_oracle_is_deepseek_v3s_attention():
    """The model expands a latent to a key and a value for each head. Engines fold that into q."""
    modeling = pytest.importorskip("transformers.models.deepseek_v3.modeling_deepseek_v3")
    heads, draws = 3, Draws(0)
    config = modeling.DeepseekV3Config(
        hidden_size=8, q_lora_rank=8, num_attention_heads=heads, num_key_value_heads=heads
    )
    layer = modeling.DeepseekV3Attention(config, 0).double()
    q, keys = draws.normal(4, heads, 192), draws.normal(20, 576)
    mask = torch.full((4, 20), -torch.inf).triu(17)
    with torch.no_grad():
        k, v = layer.expand_kv(*keys[None, None].split([512, 64], -1))
        want, _ = modeling.eager_attention_forward(
            layer, q.transpose(0, 1)[None], k, v, mask, layer.scaling
        )
        to_key, to_value = layer.kv_b_proj.weight.view(heads, 256, 512).split(128, 1)
        folded = torch.cat([torch.einsum("thd,hdc->thc", q[..., :128], to_key), q[..., 128:]], -1)
        got = torch.einsum("thc,hdc->thd", latent.dense(folded, keys, layer.scaling).out, to_value)
    torch.testing.assert_close(got, want[0], rtol=0, atol=1e-6)  # its softmax is in fp32


@pytest.mark.slow
def test_sparse_oracle_is_deepseek_v4s_attention():
    modeling = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")
    draws = Draws(0)
    q, keys, sinks = draws.normal(5, 3, 512), draws.normal(1, 1, 30, 512), draws.normal(3) + 2
    chosen = draws.uniform(0, 1, 5, 30) < torch.tensor([0, 0.1, 0.3, 0.6, 1])[:, None]
    layer = SimpleNamespace(num_key_value_groups=3, sinks=sinks, training=False)
    mask = torch.zeros(5, 30).masked_fill(~chosen, -torch.inf)
    want, _ = modeling.eager_attention_forward(
        layer, q.transpose(0, 1)[None], keys, keys, mask, 0.05
    )
    got = latent.sparse(q, [keys[0, 0, row] for row in chosen], 0.05, sinks)
    torch.testing.assert_close(got.out, want[0], rtol=0, atol=1e-12)


def test_merged_halves_are_the_whole():
    draws = Draws(0)
    q, keys = draws.normal(3, 2, 576), draws.normal(40, 576)
    a, b, whole = (
        latent.sparse(q, seen, 0.1)
        for seen in (
            [keys[:9], keys, keys[:0]],
            [keys[9:], keys[:0], keys[:0]],
            [keys, keys, keys[:0]],
        )
    )
    merged = latent.merge(a.out, a.lse, b.out, b.lse, torch.bfloat16)
    torch.testing.assert_close((merged.out, merged.lse), (whole.out, whole.lse))
    assert float(whole.lse[0, 1]) == pytest.approx(float((0.1 * keys @ q[0, 1]).exp().sum().log()))


def test_packed_formats_byte_by_byte():
    """The second key of a page of two: 1.5 times its group's scale, and a last column of -2."""
    one_and_a_half, minus_two = b"\x3c", b"\x00\xc0"
    rotary = bytes(126) + minus_two
    v32 = bytes(656) + one_and_a_half * 512 + struct.pack("<4f", 1, 0.25, 3, 8) + rotary
    v4 = bytes(576) + one_and_a_half * 448 + rotary + bytes(8) + bytes([*range(125, 132), 0xFF])
    scales = {"v32": [1, 0.25, 3, 8], "v4": [0.25, 0.5, 1, 2, 4, 8, 16]}
    for format, page, group in ("v32", v32, 128), ("v4", v4, 64):
        cache = torch.tensor(list(page), dtype=torch.uint8).view(1, 2, -1)
        want = [1.5 * scale for scale in scales[format] for _ in range(group)] + [0] * 63 + [-2]
        assert latent_cache.decode(cache, format)[0, 1].tolist() == want


@pytest.fixture
def rig_around(rig_with, monkeypatch):
    def make(backend):
        monkeypatch.setattr(rounding_latent, "made", backend, raising=False)
        return rig_with(f"{rounding_latent.__name__}:made")

    return make


V4 = SparseCase(lengths=(128, 30), second=(512, 0), sinks=True)
CASES = {
    "v4": (SPARSE, V4),
    "v4-noise": (SPARSE, V4.but(pattern="noise")),
    "v4-extremes": (SPARSE, V4.but(pattern="extremes")),
    "v32-lse": (SPARSE, SparseCase(lengths=(300, 0), format="v32", any_scales=True, lse=True)),
    "v32-ramp": (SPARSE, SparseCase(lengths=(300,), format="v32", pattern="ramp")),
    "mean": (SPARSE, SparseCase(lengths=(512,), pattern="mean")),
    "dense-fp8": (DENSE, DenseCase(requests=((2, 300),), fp8=True, pattern="needles")),
}


@named("row", CASES)
def test_declared_roundings_pass(rig_around, row):
    rig = rig_around(Rounding())
    check(rig, *row)
    assert rig.bound_used > 0


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_each_rounding_must_be_declared(rig_around, rounding):
    row = CASES["mean" if rounding == "16-bit-partials" else "v4-noise"]
    check(rig_around(Rounding([rounding], [rounding])), *row)
    with pytest.raises(CaseFailure, match="bound"):
        check(rig_around(Rounding([rounding], [])), *row)


@pytest.mark.parametrize("case", [V4, SparseCase(lengths=(2048,), pattern="census")])
def test_one_lost_key_is_seen_through_all_roundings(rig_around, case):
    with pytest.raises(CaseFailure, match="bound"):
        check(rig_around(LosesOneKey()), SPARSE, case)


def test_any_query_may_be_rounded_where_that_is_declared():
    """The cases draw e4m3 queries for such a backend, but a model's chained step cannot."""
    draws = Draws(0)
    q, keys = (x.bfloat16().double() for x in (draws.normal(1, 8, 576), draws.normal(200, 576)))
    got = latent.dense(rounding_latent.rounded_queries(q.float()).double(), keys, 0.04)
    answer = latent.dense(q, keys, 0.04, allowed=latent.Allowed(["fp8-queries"]))
    assert_answer(answer, got.out, got.lse)
    with pytest.raises(Mismatch):
        assert_answer(latent.dense(q, keys, 0.04), got.out, got.lse)
