"""The builtin per-token steps name the cause of bad input, and then have written nothing."""

import math

import pytest
import torch

from infercts import Activation, Gating, Norm, Rotation
from infercts.protocol.moe import Glu
from suite.selftest.kernels.test_builtin import builtin, call, ints, zeros  # noqa: F401

pytestmark = pytest.mark.selftest

FP8, FP32 = torch.float8_e4m3fn, torch.float32


def ones(*shape, dtype=torch.bfloat16):
    return zeros(*shape, dtype=dtype) + 1


def arguments_of(name):
    slots, rows = ints(2).long(), {name: ones(2, 3, 16) for name in ("x", "gate", "out")}
    caches = {"k_cache": zeros(2, 4, 3, 16), "v_cache": zeros(2, 4, 3, 16), "slot_mapping": slots}
    norm = {"weight": ones(16), "out": zeros(2, 3, 16), "norm": Norm(1e-6)}
    return {
        "kv_store": {
            "k": rows["x"],
            "v": rows["gate"],
            **caches,
            "k_descale": None,
            "v_descale": None,
        },
        "latent_store": {"x": ones(2, 576), "cache": zeros(2, 4, 656, dtype=torch.uint8)}
        | {"format": "v32", "slot_mapping": slots, "descale": None},
        "rope": {"q": rows["x"], "k": None, "positions": slots, "cos_sin": zeros(5, 8)}
        | {"rotation": Rotation(False)},
        "add_rms_norm": {"x": rows["x"], "residual": None, **norm},
        "gated_norm": {"x": rows["x"], "gate": rows["gate"], **norm, "gating": Gating()},
        "gated_activation": {"x": ones(2, 32), "out": zeros(2, 16), "activation": Activation()},
        "gated_add": {"x": ones(2, 16), "gate": None, "addend": None, "out": zeros(2, 16)},
        "top_k_top_p": {"logits": ones(2, 9, dtype=FP32), "k": ints(2) + 1, "p": None},
    }[name]


def same(name):
    return lambda arguments: arguments[name]


BAD = {
    "kv_store": [
        ({"v": zeros(2, 2, 16)}, "v has heads = 2, but k has 3"),
        ({"v_cache": zeros(2, 4, 3, 16, dtype=FP8)}, "v_cache must have dtype torch.bfloat16"),
        ({"slot_mapping": ints(2)}, "slot_mapping must have dtype torch.int64"),
        ({"k_descale": zeros(1, dtype=FP32)}, "k_descale is for fp8 caches"),
        ({"k_cache": zeros(2, 0, 3, 16), "v_cache": zeros(2, 0, 3, 16)}, "page size cannot be 0"),
    ],
    "latent_store": [
        ({"format": "v41"}, "format must be 'plain' or 'v32' or 'v4', not 'v41'"),
        ({"format": "v4"}, "v4 packs 512 columns into 584 bytes, but x has 576"),
        ({"x": zeros(2, 576, dtype=torch.float16)}, "x must have dtype torch.bfloat16"),
        ({"cache": zeros(2, 4, 660, dtype=torch.uint8)[..., :656]}, "must be contiguous"),
        (
            {"format": "plain", "cache": zeros(2, 4, 576, dtype=FP8), "descale": 0.5},
            "descale must be a tensor of one element",
        ),
    ],
    "rope": [
        ({"cos_sin": zeros(5, 7)}, "needs a sine for each cosine"),
        ({"offset": 10}, "end at 18, but a head has 16"),
        ({"offset": -2}, "offset must be an integer of at least 0"),
        ({"k": same("q")}, "k cannot be q"),
        ({"positions": ints(3).long()}, "positions has tokens = 3, but q has 2"),
    ],
    "add_rms_norm": [
        ({"weight": zeros(15)}, "weight has width = 15, but x has 16"),
        ({"eps": -1.0}, "eps cannot be negative"),
        ({"eps": math.nan}, "eps must be a finite number"),
        ({"residual": same("out")}, "out cannot be the residual"),
        ({"bias": zeros(16, dtype=FP32)}, "bias must have dtype torch.bfloat16"),
        (
            {"x": zeros(1, 2**15 + 1), "out": zeros(1, 2**15 + 1), "weight": zeros(2**15 + 1)},
            "the limit is 32,768",
        ),
    ],
    "gated_norm": [
        ({"gate": None}, "gate must be a tensor"),
        ({"function": "gelu"}, "must be 'silu' or 'sigmoid', not 'gelu'"),
    ],
    "gated_activation": [
        ({"out": zeros(2, 32)}, "x has 32 columns, but needs twice out's 32"),
        ({"function": "relu"}, "not 'relu'"),
        ({"function": "gelu", "glu": Glu(limit=7)}, "gelu takes no alpha, beta or limit"),
        ({"glu": Glu(limit=0)}, "limit must be positive"),
    ],
    "gated_add": [({"gate": zeros(2, 2)}, "gate has 2 columns, but needs 1 or x's 16")],
    "top_k_top_p": [
        ({"logits": zeros(2, 9)}, "logits must have dtype torch.float32"),
        ({"k": 5}, "k must be a tensor, not int"),
        ({"p": zeros(3, dtype=FP32)}, "p has tokens = 3, but logits has 2"),
    ],
}


@pytest.mark.parametrize("name", BAD)
def test_bad_input(builtin, name):  # noqa: F811
    for changes, cause in BAD[name]:
        arguments = arguments_of(name)
        changes = {key: x(arguments) if callable(x) else x for key, x in changes.items()}
        with pytest.raises(ValueError, match=cause):
            call(getattr(builtin, name), arguments, changes)
        fresh = arguments_of(name)
        assert all(x.equal(fresh[key]) for key, x in arguments.items() if torch.is_tensor(x))
    call(getattr(builtin, name), arguments_of(name), {})


def test_filter_ends_on_any_contents_and_spares_other_rows(builtin):  # noqa: F811
    logits = torch.arange(5 * 7.0, device=ints(1).device).view(5, 7)
    logits[0], logits[1, 2], logits[2, 3], logits[3] = math.nan, math.nan, math.inf, -math.inf
    builtin.top_k_top_p(logits, ints(5) + 3, ones(5, dtype=FP32) * 0.7)
    assert logits[4].tolist() == [-math.inf] * 5 + [33, 34]


def test_filter_with_p_of_one_keeps_even_the_least(builtin):  # noqa: F811
    """Engines turn top-p off in this way. The contract would let a rounding drop this tail."""
    logits = -40 * torch.arange(5.0, device=ints(1).device)[None]
    builtin.top_k_top_p(logits, None, ones(1, dtype=FP32))
    assert logits.isfinite().all()
