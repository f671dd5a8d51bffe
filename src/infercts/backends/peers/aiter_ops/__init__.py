"""The backends that call an installed aiter, AMD's kernel library."""

from collections.abc import Iterator

from infercts.backends.peers.aiter_ops import (
    attention,
    delta,
    flash,
    indexer,
    indexer_fp8,
    latent,
    matmul,
    moe,
    tokenwise,
)
from infercts.backends.peers.library import Adapter, Library, Peer, card, on_gfx950, require_gpu


class _AiterPeer(Peer):
    # PyPI's `aiter` is another project, which has no `ops`.
    library = Library(
        "aiter (github.com/ROCm/aiter)",
        "aiter.ops",
        "amd-aiter",
        switches=("AITER_TRITON_ONLY", "CU_NUM"),
    )


class Triton(_AiterPeer):
    def adapters(self) -> Iterator[Adapter]:
        target = card()
        if target and not target.is_amd:  # its launches pass options that only AMD's Triton knows
            raise RuntimeError("its kernels need an AMD GPU, or TRITON_INTERPRET=1")
        yield attention.ADAPTER
        if target:
            yield from matmul.adapters(has_fp4=on_gfx950())
            yield from (delta.RULE, delta.CONVOLUTION)
            yield latent.DENSE
            yield from (tokenwise.ROPE, *tokenwise.COMPILED)
            yield from (moe.ROUTE, moe.experts_adapter(target))
        if on_gfx950():
            yield from (indexer.K_STORE, indexer.Q_QUANTIZE, indexer.LOGITS)
            yield latent.V4


class Fp8Indexer(_AiterPeer):
    def adapters(self) -> Iterator[Adapter]:
        require_gpu("AMD")
        yield from (indexer_fp8.K_STORE, indexer_fp8.LOGITS, latent.PLAIN)


class Flash(_AiterPeer):
    def adapters(self) -> Iterator[Adapter]:
        require_gpu("AMD")
        yield flash.ADAPTER
