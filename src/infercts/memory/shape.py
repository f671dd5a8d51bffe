"""A model's geometry, layer by layer, from its metadata."""

import math
from typing import Any

from msgspec import Struct

from infercts.errors import InputError
from infercts.memory.header import Metadata

MAX_BLOCKS = 512
_MAX_VALUE = 2**31

# Where the header has no pattern, one layer in so many is full and the others have the window.
# A negative period has its full layer first. llama.cpp ignores other architectures' windows.
_WINDOW_PERIODS = {
    "afmoe": 4,
    "cohere2": 4,
    "cohere2moe": -4,
    "exaone-moe": 4,
    "exaone4": 4,
    "gemma2": 2,
    "gemma3": 6,
    "gemma3n": 5,
    "gpt-oss": 2,
    "laguna": -4,
    "llama4": 4,
    "mellum": 4,
    "muse-glimmer": 4,
    "olmo2": 4,
    "plamo3": 8,
    "smallthinker": -4,
}
_DELTA_NETS = ("qwen3next", "qwen35", "qwen35moe", "qwen4exp")
# What llama.cpp assumes where the header is silent.
_DEFAULTS: dict[str, Metadata] = {
    "exaone4": {"attention.sliding_window": 4096},
    "gemma2": {"attention.sliding_window": 4096},
    "llama4": {"attention.sliding_window": 8192},
    **{name: {"full_attention_interval": 4} for name in _DELTA_NETS},
}
# Whatever size the header gives, unless that is 0.
_FIXED_WINDOWS = {"llama4": 8192, "smallthinker": 4096}
_GEMMA3N_CACHED_LAYERS = 20
_EXAONE4_WINDOWED_BLOCKS = 64  # its other sizes ignore their window


class Layer(Struct, frozen=True):
    heads: int
    kv_heads: int  # 0 without attention
    key: int  # a head's size
    value: int
    windowed: bool
    cached: bool  # False where it reads an earlier layer's cache, or has none
    recurrent: bool
    ngram: bool  # keeps the history of qwen4exp's n-gram convolution


class Shape:
    def __init__(self, source: str, architecture: str, metadata: Metadata) -> None:
        self.source, self.architecture = source, architecture
        self._metadata = _DEFAULTS.get(architecture, {}) | metadata
        self.blocks = self.required("block_count")
        if self.blocks > MAX_BLOCKS:
            raise self.error(f"it has {self.blocks} blocks, and the limit is {MAX_BLOCKS}")
        self.trunk = self.blocks - self.count("nextn_predict_layers")  # the rest are MTP heads
        if self.trunk < 1:
            raise self.error("nextn_predict_layers leaves no other block")
        self.embedding = self.required("embedding_length")
        self.trained_context = self.count("context_length")
        self.window = self._window()
        self.causal = bool(self._metadata.get("attention.causal", True))
        self.latent = bool(self.count("attention.key_length_mla"))  # MLA, which caches K alone
        self.streams = self.count("hyper_connection.count") or 1
        self.indexer_key = self.count("attention.indexer.key_length")
        self.conv_state, self.scan_state = self._state_sizes()
        history = max(self.count("ple.conv_kernel") - 1, 0) * self.count("ple.ngram_size")
        self.ngram_state = history * self.streams * self.embedding
        self.layers = self._layers()
        self.layer_kinds = tuple(dict.fromkeys(self.layers))

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.source}: {cause}")

    def flag(self, key: str, default: Any = False) -> Any:
        return self._metadata.get(key, default)

    def count(self, key: str) -> int:
        """0 where it is absent, and the largest where it differs by layer."""
        return max(self._numbers(key), default=0)

    def required(self, key: str) -> int:
        if not (value := self.count(key)):
            raise self.error(f"it gives no {self.architecture}.{key}")
        return value

    def by_layer(self, key: str, default: int = 0) -> list[int]:
        values = self._numbers(key)
        if not isinstance(self._metadata.get(key), list):
            return (values or [default]) * self.blocks
        if len(values) < self.trunk:
            raise self.error(f"{key} has {len(values)} entries for {self.blocks} blocks")
        return (values + [max(values)] * self.blocks)[: self.blocks]

    def _numbers(self, key: str) -> list[int]:
        value = self._metadata.get(key, [])
        values = value if isinstance(value, list) else [value]
        counts = [int(v) for v in values if isinstance(v, int) and 0 <= v < _MAX_VALUE]
        if len(counts) < len(values):
            raise self.error(f"{self.architecture}.{key} is {value!r:.60}, which is no count")
        return counts

    def _window(self) -> int:
        if self.architecture == "exaone4" and self.trunk != _EXAONE4_WINDOWED_BLOCKS:
            return 0
        declared = self.count("attention.sliding_window")
        return declared and _FIXED_WINDOWS.get(self.architecture, declared)

    def _state_sizes(self) -> tuple[int, int]:
        """Elements of a recurrent layer's two states, for one sequence."""
        if head := self.count("wkv.head_size"):
            return (self.count("token_shift_count") or 2) * self.embedding, self.embedding * head
        if history := self.count("shortconv.l_cache"):
            return (history - 1) * self.embedding, 0
        taps = max(self.count("ssm.conv_kernel") - 1, 0)
        if head := self.count("kda.head_dim"):
            inner = head * self.count("attention.head_count")
            return 3 * (taps or 3) * inner, head * inner
        inner, state = self.count("ssm.inner_size"), self.count("ssm.state_size")
        return taps * (inner + 2 * self.count("ssm.group_count") * state), state * inner

    def _layers(self) -> list[Layer]:
        heads = self.by_layer("attention.head_count")
        kv_heads = heads
        if "attention.head_count_kv" in self._metadata:
            kv_heads = self.by_layer("attention.head_count_kv")
        key = self.count("attention.key_length") or self.embedding // max(*heads, 1)
        value = self.count("attention.value_length") or self.embedding // max(*heads, 1)
        window_key = self.count("attention.key_length_swa") or key
        window_value = self.count("attention.value_length_swa") or value
        own_cache = self.blocks - self.count("attention.shared_kv_layers")
        if self.architecture == "gemma3n":
            own_cache = _GEMMA3N_CACHED_LAYERS
        recurrent, windowed = self._recurrent(kv_heads), self._windowed()
        ngrams = self._numbers("ple.layers")
        layers = []
        for index in range(self.blocks):
            attends = heads[index] and (not recurrent[index] or self.architecture == "falcon-h1")
            cached_heads = kv_heads[index] if attends else 0
            layers.append(
                Layer(
                    heads=heads[index],
                    kv_heads=cached_heads,
                    key=window_key if windowed[index] else key,
                    value=window_value if windowed[index] else value,
                    windowed=windowed[index],
                    cached=bool(cached_heads) and index < own_cache and self.causal,
                    recurrent=recurrent[index],
                    ngram=index in ngrams,
                )
            )
        return layers

    def _recurrent(self, kv_heads: list[int]) -> list[bool]:
        if not self.conv_state + self.scan_state:
            chosen = [False] * self.blocks
        elif "attention.recurrent_layers" in self._metadata:
            chosen = [bool(flag) for flag in self.by_layer("attention.recurrent_layers")]
        elif interval := self.count("full_attention_interval"):
            chosen = [(index + 1) % interval != 0 for index in range(self.blocks)]
        elif self.architecture.startswith("nemotron_h"):  # each block is one thing only
            widths = self.by_layer("feed_forward_length")
            chosen = [not (heads or width) for heads, width in zip(kv_heads, widths, strict=True)]
        else:
            everywhere = self.architecture == "falcon-h1" or "wkv.head_size" in self._metadata
            chosen = [everywhere or not heads for heads in kv_heads]
        return [flag and index < self.trunk for index, flag in enumerate(chosen)]

    def _windowed(self) -> list[bool]:
        key, usual = "attention.sliding_window_pattern", _WINDOW_PERIODS.get(self.architecture, 1)
        if not self.window:
            return [False] * self.blocks
        if isinstance(self._metadata.get(key), list):
            return [bool(flag) for flag in self.by_layer(key)]
        period = self.count(key) or abs(usual)
        full = 0 if usual < 0 else period - 1
        return [index % period != full for index in range(self.blocks)]

    @property
    def expert_scale(self) -> bool:
        scale = self.flag("expert_weights_scale", 1)
        return isinstance(scale, float) and bool(scale) and not math.isclose(scale, 1)
