"""The adapters of the per-token steps, with plain torch in place of kernels that need a card."""

import functools
import os

import pytest
import torch

from infercts import Activation, Norm, Rotation, protocol
from infercts.backends import plain
from infercts.backends.peers import tokenwise as shared
from infercts.backends.peers.aiter_ops import tokenwise as aiter
from infercts.backends.peers.flashinfer_ops import tokenwise as flashinfer
from infercts.backends.peers.vllm_ops import tokenwise as vllm
from infercts.protocol.moe import Glu
from suite.common.operation import check, context_of
from suite.families import OPERATIONS
from suite.selftest.peers.stand_ins import PEERS_VARIABLE
from suite.selftest.peers.test_real_packages import signature_in_source

pytestmark = pytest.mark.selftest


def reshape_and_cache_flash(k, v, k_cache, v_cache, slots, kind, *scales):
    assert kind == ("fp8" if k_cache.itemsize == 1 else "auto")
    plain.kv_store(k, v, k_cache, v_cache, slots, *scales)


def concat_and_cache_mla(latent, rotary, cache, slots, kind, scale):
    assert latent.shape[1] == 512
    format = "v32" if kind == "fp8_ds_mla" else "plain"
    plain.latent_store(torch.cat([latent, rotary], 1), cache, format, slots, scale)


def append_paged_kv_cache(k, v, requests, positions, caches, table, starts, last_page):
    size = caches[0].shape[1]
    slots = table[starts[requests] + positions // size].long() * size + positions % size
    plain.kv_store(k, v, *caches, slots, None, None)


def rotary_embedding(positions, q, k, size, table, is_neox, offset=0, inverse=False):
    q, k = (x if x is None else x.view(len(x), -1, size) for x in (q, k))
    plain.rope(q, k, positions, table, Rotation(not is_neox, offset, inverse))


def aiter_rope(x, y, cos, sin, positions, style, reuse_freqs_front_part, nope_first):
    assert (x.shape[2], x.shape[1] % y.shape[1]) == (2 * cos.shape[1], 0)
    plain.rope(x, y, positions, torch.cat([cos, sin], 1), Rotation(style == 1))


def norm(offset=0.0):
    def bare(x, weight, eps, out=None):
        out = torch.empty_like(x) if out is None else out
        return plain.add_rms_norm(x, None, weight, out, Norm(eps, offset)) or out

    return bare


def norm_in_place(offset=0.0):
    return lambda x, sums, w, eps: plain.add_rms_norm(x, sums, w, x, Norm(eps, offset))


def activation(function, interleaved=False):
    def run(out, x, limit=None, alpha=1.0, beta=0.0):
        plain.gated_activation(x, out, Activation(function, Glu(alpha, beta, limit), interleaved))

    return run


def top_k_mask_logits(logits, k):
    logits = logits.clone()
    return plain.top_k_top_p(logits, k, None) or logits


cached_signature = functools.cache(signature_in_source)
KERNELS = {
    "apply_rope_with_cos_sin_cache_inplace": rotary_embedding,
    "rope_cached_thd_positions_2c_fwd_inplace": aiter_rope,
    "_custom_ops.rms_norm": lambda out, *rest: norm()(*rest, out),
    "rmsnorm.rms_norm": norm(),
    "rmsnorm": norm(),
    "gemma_rmsnorm": norm(1.0),
    "fused_add_rms_norm": norm_in_place(),
    "fused_add_rmsnorm": norm_in_place(),
    "gemma_fused_add_rmsnorm": norm_in_place(1.0),
    "rmsnorm2d_fwd_with_add": lambda out, x, old, new, w, eps: plain.add_rms_norm(
        x, new.copy_(old), w, out, Norm(eps)
    ),
    "silu_and_mul": activation("silu"),
    "silu_and_mul_with_clamp": activation("silu"),
    "gelu_and_mul": activation("gelu"),
    "gelu_tanh_and_mul": activation("gelu-tanh"),
    "swigluoai_and_mul": lambda out, x, alpha, most: activation("silu", True)(
        out, x, most, alpha, 1
    ),
}


def stand_in(name):
    """Where the library's source is at hand, each call must also fit its signature."""
    found = (kernel for end, kernel in KERNELS.items() if name.endswith(f".{end}"))
    kernel = next(found, None) or globals()[name.rpartition(".")[2]]

    def call(*arguments, **keywords):
        if os.environ.get(PEERS_VARIABLE) and not name.startswith("torch.ops."):
            cached_signature(name).bind(*arguments, **keywords)
        if name.startswith("flashinfer.activation."):  # its output comes second
            arguments = arguments[::-1]
        return kernel(*arguments, **keywords)

    return call


LIBRARIES = {
    "vllm": vllm.COMPILED,
    "flashinfer": flashinfer.ADAPTERS,
    "aiter": (aiter.ROPE, *aiter.COMPILED),
}


@pytest.mark.parametrize(
    "adapter",
    [
        pytest.param(adapter, id=f"{library}-{adapter.function.__name__}")
        for library, adapters in LIBRARIES.items()
        for adapter in adapters
    ],
)
def test_each_feature_in_the_scope(rig_with, monkeypatch, adapter):
    name, called = adapter.function.__name__, set()
    for module in shared, vllm, flashinfer, aiter:
        monkeypatch.setattr(module, "entry", lambda dotted: called.add(dotted) or stand_in(dotted))
    rig, operation = rig_with("torch"), OPERATIONS[name]
    rig.backend._implementation = type("Adapted", (), {name: staticmethod(adapter.function)})
    rig.setup.backend.scopes[name] = adapter.scope
    cases = [operation.with_feature(feature) for feature in protocol.OPERATIONS[name].features]
    cases += [
        change(case) for case in cases for change in next(iter(operation.axes.values())).values()
    ]
    for case in [operation.typical, *cases, *operation.unit_tests]:
        if operation.fits(case := case.but(tokens=5), context_of(rig, name)):
            check(rig, operation, case)
    assert called == set(adapter.calls)
