"""The delta rule's oracles agree with `transformers`, and their bounds are right and narrow."""

from functools import partial

import pytest
import torch

from infercts import Gates, Scope, SlotBatch
from infercts.backends.plain import delta as plain
from infercts.harness.cases.rig import CaseFailure
from reference import delta
from suite.common.batching import int32
from suite.common.drawing import Draws
from suite.common.operation import check
from suite.delta.batches import STEPS
from suite.delta.case import ConvCase, RuleCase
from suite.delta.expected import expected_of_convolution, expected_of_rule
from suite.delta.operations import CAUSAL_CONV, DELTA_RULE
from suite.naming import named

pytestmark = pytest.mark.selftest

PREFILL = RuleCase(step="prefill", requests=((200, 209), (3, 3)), head_size=(64, 32))


@pytest.mark.slow
def test_oracles_agree_with_a_layer_of_qwen3_next():
    modeling = pytest.importorskip("transformers.models.qwen3_next.modeling_qwen3_next")
    sizes = {"num_key_heads": 2, "num_value_heads": 6, "key_head_dim": 16, "value_head_dim": 8}
    config = modeling.Qwen3NextConfig(
        hidden_size=32, **{f"linear_{k}": n for k, n in sizes.items()}
    )
    draws, layer, seen = Draws(0), modeling.Qwen3NextGatedDeltaNet(config, 0), []
    layer.requires_grad_(False).norm.register_forward_pre_hook(lambda _, given: seen.append(given))
    for parameter in layer.parameters():
        parameter.copy_(draws.normal(*parameter.shape) / 3)
    layer.A_log -= 3
    layer(hidden := draws.normal(1, 150, 32).float())

    *qkv, _, b, a = (
        x[0]
        for x in layer.fix_query_key_value_ordering(
            layer.in_proj_qkvz(hidden), layer.in_proj_ba(hidden)
        )
    )
    x = torch.cat([it.flatten(1) for it in qkv], 1)
    batch = SlotBatch(int32([0, 150]), int32([[1]]), torch.tensor([False]), max_query_len=150)
    weight, history = layer.conv1d.weight[:, 0], torch.ones(2, x.shape[1], 3)
    ((_, x, _),) = expected_of_convolution(x, weight, None, history, batch, "silu").out
    q, k, v = (it.view(like.shape) for it, like in zip(x.split([32, 32, 48], 1), qkv, strict=True))
    gates = Gates(layer.A_log, layer.dt_bias, 16**-0.5)
    ((_, out, _),) = expected_of_rule(q, k, v, a, b, torch.ones(2, 6, 8, 16), batch, gates).out
    torch.testing.assert_close(seen[0][0].view(out.shape), out.float(), atol=2e-6, rtol=1e-4)


def test_both_forms_of_the_oracle_agree():
    draws = Draws(0)
    shapes = (150, 2, 16), (150, 2, 16), (150, 4, 8), (150, 4), (150, 4), (4,), (4,)
    *inputs, a_log, dt_bias = (draws.normal(*shape) for shape in shapes)
    tokens, state = delta.tokens_of(*inputs, a_log - 3, dt_bias), draws.normal(4, 8, 16)
    stepped = delta.token_by_token(state, tokens, torch.float32)
    chunked = delta.chunk_by_chunk(state, tokens, torch.bfloat16)
    torch.testing.assert_close(chunked.out, stepped.out, atol=1e-12, rtol=0)
    torch.testing.assert_close(chunked.states, stepped.states[:, -1:], atol=1e-12, rtol=0)


def inverse_in_fp16(lower):
    """By halves, with each block and each product rounded."""
    if (size := lower.shape[-1]) == 1:
        return torch.ones_like(lower)
    cut = size // 2
    top, bottom = inverse_in_fp16(lower[:, :cut, :cut]), inverse_in_fp16(lower[:, cut:, cut:])
    corner = (bottom @ lower[:, cut:, :cut].half().float()).half().float() @ top
    rows = torch.nn.functional.pad(top, (0, size - cut)), torch.cat([-corner, bottom], 2)
    return torch.cat(rows, 1).half().float()


def rounding_chunk(dtype, inverts_first, s, q, k, v, g, beta):
    """With each operand of a product rounded. FLA applies the inverse before reading the state."""

    def rounded(x):
        return x.to(dtype).float()

    g = (g.exp() + 1e-10).log()  # as FlashInfer does
    q, k, total, beta = rounded(q), rounded(k), g.cumsum(1)[:, :, None], beta[:, :, None]
    decay, since, operand = (total - total.mT).exp().tril(), total.exp(), rounded(s).mT
    inverse = rounded(inverse_in_fp16((decay * (rounded(beta * k) @ k.mT)).tril(-1)))
    if inverts_first:
        values, keys = (rounded(inverse @ rounded(beta * x)) for x in (v, since * k))
        corrections = values - keys @ operand
    else:
        corrections = inverse @ rounded(beta * (v - since * (k @ operand)))
    out = since * (q @ operand) + rounded(decay * (q @ k.mT)) @ rounded(corrections)
    s *= since[:, -1:]
    s += rounded((total[:, -1:] - total).exp() * corrections).mT @ k
    return out


@named(
    "case",
    {
        **{gates: PREFILL.but(gates=gates) for gates in ("usual", "extreme", "strong", "open")},
        "closed": PREFILL.but(gates="closed"),
        "dense": PREFILL.but(keys="normal"),
        "float16": PREFILL.but(dtype="float16", half_state=True, scale=1.0),
        "memory": PREFILL.but(keys="memory"),
        "one-key": PREFILL.but(keys="memory", memories=1),
    },
)
@named("inverts_first", {"as-fla": True, "from-the-misses": False})
def test_chunks_of_any_size_may_round_their_operands(rig_with, monkeypatch, case, inverts_first):
    dtype, rig = getattr(torch, case.dtype or "bfloat16"), rig_with("torch")
    monkeypatch.setattr(plain, "_chunk", partial(rounding_chunk, dtype, inverts_first))
    for size in 16, 64, 128:
        monkeypatch.setattr(plain, "_CHUNK", size)
        check(rig, DELTA_RULE, case)
    assert rig.bound_used > 0


@named("half_state", {"fp32": False, "bf16": True})
def test_verify_may_round_its_state_between_tokens_only_if_it_stores_it_so(
    rig_with, monkeypatch, half_state
):
    def rounding_token(s, *inputs, exact=plain._token):
        out = exact(s, *inputs)
        s.copy_(s.bfloat16())
        return out

    monkeypatch.setattr(plain, "_token", rounding_token)
    run = partial(check, rig_with("torch", diagnoses=False), DELTA_RULE)
    case = RuleCase(**STEPS["verify"], half_state=half_state)
    if half_state:
        run(case)
    else:
        with pytest.raises(CaseFailure, match="out of bounds"):
            run(case)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_convolution_may_round_its_products_only_if_it_says_so(rig_with, monkeypatch, dtype):
    class RoundingWeight:
        def __init__(self, weight):
            self.shape, self._weight, self.float = weight.shape, weight, lambda: self

        def __rmul__(self, inputs):
            return (inputs.to(self._weight.dtype) * self._weight).float()

    rig, case = rig_with("torch", diagnoses=False), ConvCase(**STEPS["prefill"], dtype=dtype)
    monkeypatch.setattr(
        rig.setup.backend.implementation,
        "causal_conv",
        lambda x, weight, *rest: plain.causal_conv(x, RoundingWeight(weight), *rest),
    )
    with pytest.raises(CaseFailure, match="out of bounds"):
        check(rig, CAUSAL_CONV, case)
    rig.setup.backend.scopes["causal_conv"] = Scope(roundings=("16-bit-products",))
    check(rig, CAUSAL_CONV, case)


@named(
    "fault",
    {
        "prefill-beta": ("_chunk", "prefill", 1, 0.93),
        "prefill-gate": ("_chunk", "prefill", 1.002, 1),
        "decode-beta": ("_token", "decode", 1, 0.998),
        "decode-gate": ("_token", "decode", 1.002, 1),
    },
)
def test_bounds_are_narrow_enough_to_show_a_small_error(rig_with, monkeypatch, fault):
    name, step, on_gate, on_beta = fault
    right = getattr(plain, name)
    monkeypatch.setattr(plain, name, lambda *x: right(*x[:4], x[4] * on_gate, x[5] * on_beta))
    with pytest.raises(CaseFailure, match="out of bounds"):
        check(rig_with("torch", diagnoses=False), DELTA_RULE, RuleCase(**STEPS[step]))
