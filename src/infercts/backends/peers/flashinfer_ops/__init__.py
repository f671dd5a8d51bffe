"""The backend that calls an installed FlashInfer."""

from collections.abc import Iterator

from infercts.backends.peers.flashinfer_ops import attention, delta, latent, matmul, moe, tokenwise
from infercts.backends.peers.library import Adapter, Library, Peer, require_gpu


class Paged(Peer):
    library = Library(
        "FlashInfer", "flashinfer", "flashinfer-python", switches=("FLASHINFER_CUDA_ARCH_LIST",)
    )

    def adapters(self) -> Iterator[Adapter]:
        target = require_gpu("NVIDIA")
        yield attention.ADAPTER
        if target.arch.startswith("sm_12"):
            yield latent.ADAPTER
        yield delta.RULE
        yield from matmul.adapters(target)
        yield from tokenwise.ADAPTERS
        yield moe.experts_adapter(target)
