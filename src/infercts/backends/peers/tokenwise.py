"""What the adapters of the per-token steps share. aiter's stores have vLLM's signatures."""

from typing import Any

import torch
from torch import Tensor

from infercts.backends.peers.library import Adapter, Requirement, entry
from infercts.protocol import Limit, Scope
from infercts.protocol.latent import VALUE_SIZE

CONTIGUOUS = "strided-io", "odd-strides"  # for a kernel that lacks some tensor's stride


def scope(*without: str, sizes: dict[str, Limit] | None = None, **fields: Any) -> Scope:
    """Engines never launch these kernels with no token."""
    return Scope(without=without, sizes={"tokens": Limit(least=1), **(sizes or {})}, **fields)


def adapter(function: Any, calls: tuple[str, ...], scope: Scope, release: str) -> Adapter:
    modules = [name.rpartition(".")[0] for name in calls if not name.startswith("torch.ops.")]
    return Adapter(function, calls, scope, requires=Requirement(tuple(modules), release))


def flat(x: Tensor) -> Tensor:
    """A row for each head, in the same memory."""
    return x.view(-1, x.shape[-1])


def _scale(descale: Tensor | None, like: Tensor) -> Tensor:
    return torch.ones((), device=like.device) if descale is None else descale


def kv_store_through(name: str, release: str, *without: str) -> Adapter:
    """`name` is a `reshape_and_cache_flash`. It has one set of strides for both caches."""

    def kv_store(
        k: Tensor,
        v: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        slot_mapping: Tensor,
        *descales: Tensor | None,
    ) -> None:
        kind = "auto" if k_cache.dtype == k.dtype else "fp8"
        scales = (_scale(descale, k) for descale in descales)
        entry(name)(k, v, k_cache, v_cache, slot_mapping, kind, *scales)

    narrow = scope("diffkv", "separate-caches", *CONTIGUOUS, *without)
    return adapter(kv_store, (name,), narrow, release)


def latent_store_through(name: str, release: str, *formats: str) -> Adapter:
    """`name` is a `concat_and_cache_mla`, which takes the rotary columns apart from the others."""

    def latent_store(
        x: Tensor, cache: Tensor, format: str, slot_mapping: Tensor, descale: Tensor | None
    ) -> None:
        kind = "fp8_ds_mla" if format == "v32" else "auto" if cache.dtype == x.dtype else "fp8"
        parts = x[:, :VALUE_SIZE], x[:, VALUE_SIZE:]
        entry(name)(*parts, cache, slot_mapping, kind, _scale(descale, x))

    return adapter(latent_store, (name,), scope("odd-strides", formats=formats), release)
