"""The backends that call an installed vLLM, of version 0.35.0 or 0.36.0."""

from collections.abc import Iterator

from infercts.backends.peers.library import (
    Adapter,
    Library,
    Peer,
    card,
    entry,
    on_gfx950,
    require_gpu,
)
from infercts.backends.peers.vllm_ops import (
    attention,
    choice,
    delta,
    flash,
    flash_mla,
    indexer_logits,
    latent,
    layers,
    marlin_linear,
    matmul,
    moe,
    rocm,
    rocm_sparse,
    routers,
    sconv,
    tokenwise,
    topk,
    writers,
)

_SWITCHES = (
    delta.TUNING_SWITCH,
    "VLLM_BATCH_INVARIANT",
    "VLLM_ROCM_FP8_MFMA_PAGE_ATTN",
    "VLLM_ROCM_USE_AITER",
    "VLLM_ROCM_USE_AITER_MHA",
)


class _VllmPeer(Peer):
    library = Library("vLLM", "vllm", "vllm", _SWITCHES)


def _beside_attention() -> Iterator[Adapter]:
    if not entry("vllm.triton_utils.HAS_TRITON"):
        raise RuntimeError("vLLM has turned Triton off; with no GPU, set CUDA_VISIBLE_DEVICES=")
    yield from (sconv.METADATA, sconv.CONVOLUTION)
    if target := card():
        yield from (delta.RULE, delta.CONVOLUTION)  # Triton's interpreter cannot run these
        yield topk.decode_adapter("per_row" if target.is_amd else "auto")
        yield from writers.adapters(target)
        yield matmul.triton_adapter()
        yield from (routers.adapter(target), moe.TRITON)
    if on_gfx950():
        yield from (layers.ADAPTER, rocm_sparse.ADAPTER)


class Triton(_VllmPeer):
    """What vLLM runs once it is told to use Triton attention."""

    def adapters(self) -> Iterator[Adapter]:
        yield from _beside_attention()
        yield attention.ADAPTER
        yield from (latent.triton_dense(), latent.merge(compiled=False))
        if card():  # their launchers ask about it
            yield from tokenwise.in_triton()


class Default(_VllmPeer):
    """What vLLM runs on this card if it is told nothing."""

    def adapters(self) -> Iterator[Adapter]:
        require_gpu()
        adapter, self.why_left_out = choice.default_attention()
        yield adapter
        yield from _beside_attention()


class Cuda(_VllmPeer):
    """vLLM's compiled kernels."""

    def adapters(self) -> Iterator[Adapter]:
        target = require_gpu("NVIDIA")
        yield from (matmul.quantize_adapter(target), matmul.cutlass_adapter(target))
        yield writers.COMPILED_K_STORE
        yield latent.merge(compiled=True)
        if target.arch == "sm_90":
            yield from flash_mla.ADAPTERS
        yield from tokenwise.COMPILED
        yield routers.adapter(target)


class DeepGemm(_VllmPeer):
    def adapters(self) -> Iterator[Adapter]:
        yield matmul.deepgemm_adapter(require_gpu("NVIDIA"))
        yield indexer_logits.ADAPTER


class Marlin(_VllmPeer):
    def adapters(self) -> Iterator[Adapter]:
        require_gpu("NVIDIA")
        yield from (marlin_linear.ADAPTER, moe.MARLIN)


class TritonKernels(_VllmPeer):
    """OpenAI's triton_kernels, which vLLM ships and serves gpt-oss with."""

    def adapters(self) -> Iterator[Adapter]:
        require_gpu()
        yield moe.TRITON_KERNELS


class Rocm(_VllmPeer):
    """On an NVIDIA card, the one kernel of gfx950's that can be built for it."""

    def adapters(self) -> Iterator[Adapter]:
        target = require_gpu()
        if target.is_amd:
            yield from (rocm.ADAPTER, latent.merge(compiled=True))
        if on_gfx950() or not target.is_amd:
            yield rocm_sparse.ADAPTER


class Flash(_VllmPeer):
    def adapters(self) -> Iterator[Adapter]:
        target = require_gpu("NVIDIA")
        yield flash.adapter(sinks=False)
        if target.arch == "sm_90":
            yield from (latent.flash_dense(), latent.flash_sparse())


class FlashSinks(_VllmPeer):
    def adapters(self) -> Iterator[Adapter]:
        require_gpu("NVIDIA")
        yield flash.adapter(sinks=True)


class PersistentTopk(_VllmPeer):
    def adapters(self) -> Iterator[Adapter]:
        require_gpu()
        yield topk.decode_adapter("persistent")


class RowTopk(_VllmPeer):
    def adapters(self) -> Iterator[Adapter]:
        require_gpu()
        yield topk.decode_adapter("per_row")


class PrefillTopk(_VllmPeer):
    def adapters(self) -> Iterator[Adapter]:
        require_gpu()
        yield topk.prefill_adapter()
