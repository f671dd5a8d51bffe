"""The backends that call an installed vLLM, written against version 0.35.0."""

from collections.abc import Iterator

from infercts.backends.peers.library import Adapter, Library, Peer, card, entry, on_gfx950
from infercts.backends.peers.vllm_ops import attention, flash, layers, sconv, topk, writers


class _VllmPeer(Peer):
    library = Library("vLLM", "vllm", "vllm", switches=("VLLM_BATCH_INVARIANT",))


class Default(_VllmPeer):
    """What vLLM runs once it is told to use Triton attention."""

    def adapters(self) -> Iterator[Adapter]:
        if not entry("vllm.triton_utils.HAS_TRITON"):
            raise RuntimeError("vLLM has turned Triton off; with no GPU, set CUDA_VISIBLE_DEVICES=")
        yield from (attention.ADAPTER, sconv.METADATA, sconv.CONVOLUTION)
        if target := card():
            yield topk.decode_adapter("per_row" if target.is_amd else "auto")
        if on_gfx950():
            yield from (writers.K_STORE, writers.Q_QUANTIZE, layers.ADAPTER)


class Flash(_VllmPeer):
    def adapters(self) -> Iterator[Adapter]:
        _require_gpu(nvidia=True)
        yield flash.adapter(sinks=False)


class FlashSinks(_VllmPeer):
    def adapters(self) -> Iterator[Adapter]:
        _require_gpu(nvidia=True)
        yield flash.adapter(sinks=True)


class PersistentTopk(_VllmPeer):
    def adapters(self) -> Iterator[Adapter]:
        _require_gpu()
        yield topk.decode_adapter("persistent")


class RowTopk(_VllmPeer):
    def adapters(self) -> Iterator[Adapter]:
        _require_gpu()
        yield topk.decode_adapter("per_row")


class PrefillTopk(_VllmPeer):
    def adapters(self) -> Iterator[Adapter]:
        _require_gpu()
        yield topk.prefill_adapter()


def _require_gpu(nvidia: bool = False) -> None:
    target = card()
    if target is None or (nvidia and target.is_amd):
        raise RuntimeError(f"its kernels need {'an NVIDIA' if nvidia else 'a'} GPU")
