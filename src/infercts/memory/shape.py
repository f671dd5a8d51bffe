"""A model's geometry, layer by layer, from its metadata."""

import math
from typing import Any

from msgspec import Struct

from infercts.errors import InputError
from infercts.memory import architectures
from infercts.memory.header import Metadata

MAX_BLOCKS = 512
_MAX_VALUE = 2**31


class Layer(Struct, frozen=True):
    heads: int
    kv_heads: int  # 0 without attention
    key: int  # a head's size
    value: int
    windowed: bool
    cached: bool  # False where it reads an earlier layer's cache, or has none
    recurrent: bool
    ngram: bool  # keeps the history of qwen4exp's n-gram convolution
    indexed: bool  # has an indexer, with a cache of its own
    compression: int  # tokens in each cell of the compressed cache that it reads, or 0
    compresses: bool  # fills that cache, where other layers read an earlier layer's


class Shape:
    def __init__(self, source: str, architecture: str, metadata: Metadata) -> None:
        self.source, self.architecture = source, architecture
        self._metadata = architectures.DEFAULTS.get(architecture, {}) | metadata
        self.blocks = self.required("block_count")
        if self.blocks > MAX_BLOCKS:
            raise self.error(f"it has {self.blocks} blocks, and the limit is {MAX_BLOCKS}")
        self.trunk = self.blocks - self.count("nextn_predict_layers")  # the rest are MTP heads
        if self.trunk < (architecture != architectures.ASSISTANT):
            raise self.error("nextn_predict_layers leaves no other block")
        self.embedding = self.required("embedding_length")
        self.trained_context = self.count("context_length")
        self.window = self._window()
        self.has_cache = architecture not in architectures.WITHOUT_CACHE
        self.compressing = architecture in architectures.COMPRESSING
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
        return (values + [max(values, default=0)] * self.blocks)[: self.blocks]

    def _numbers(self, key: str) -> list[int]:
        value = self._metadata.get(key, [])
        values = value if isinstance(value, list) else [value]
        counts = [int(v) for v in values if isinstance(v, int) and 0 <= v < _MAX_VALUE]
        if len(counts) < len(values):
            raise self.error(f"{self.architecture}.{key} is {value!r:.60}, which is no count")
        return counts

    def _window(self) -> int:
        if self.architecture == "exaone4" and self.trunk != architectures.EXAONE4_WINDOWED_BLOCKS:
            return 0
        declared = self.count("attention.sliding_window")
        return declared and architectures.FIXED_WINDOWS.get(self.architecture, declared)

    def _state_sizes(self) -> tuple[int, int]:
        """Elements of a recurrent layer's two states, for one sequence."""
        if head := self.count("wkv.head_size"):
            return (self.count("token_shift_count") or 2) * self.embedding, self.embedding * head
        if history := self.count("shortconv.l_cache"):
            return (history - 1) * self.embedding, 0
        if self.architecture == "minimax-01":  # lightning attention
            return 0, self.count("attention.key_length") ** 2 * self.count("attention.head_count")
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
        if self.latent:
            value = self.count("attention.kv_lora_rank") or value
        window_key = self.count("attention.key_length_swa") or key
        window_value = self.count("attention.value_length_swa") or value
        own_cache, indexed = self._own_caches(), self._indexed()
        ratios = self.by_layer("attention.compress_ratios") if self.compressing else None
        sources = self._numbers("attention.kv_source_layers") or range(self.blocks)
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
                    cached=bool(cached_heads) and own_cache[index],
                    recurrent=recurrent[index],
                    ngram=index in ngrams,
                    indexed=bool(cached_heads) and indexed[index],
                    compression=ratios[index] if ratios else 0,
                    compresses=bool(ratios and ratios[index]) and index in sources,
                )
            )
        return layers

    def _own_caches(self) -> list[bool]:
        owners = self.blocks - self.count("attention.shared_kv_layers")
        if self.architecture == "gemma3n":
            owners = architectures.GEMMA3N_CACHED_LAYERS
        elif not self.has_cache or self.architecture == architectures.ASSISTANT:
            owners = 0
        elif "attention.kv_source_map" in self._metadata:
            sources = self.by_layer("attention.kv_source_map")
            return [index >= self.trunk or sources[index] == index for index in range(self.blocks)]
        return [index < owners for index in range(self.blocks)]

    def _indexed(self) -> list[bool]:
        name, trunk = self.architecture, range(self.trunk)
        if not self.indexer_key or self.compressing:  # whose indexer is of the compressed cache
            return [False] * self.blocks
        if name in architectures.SHARING_INDEXERS and "attention.indexer.types" in self._metadata:
            chosen = [bool(own) for own in self.by_layer("attention.indexer.types")[: self.trunk]]
        elif name == "glm-dsa" and self.trained_context >= architectures.GLM_SHARES_INDEXERS_FROM:
            chosen = [index < 2 or index % 4 == 2 for index in trunk]
        elif name == "minimax-m3":
            chosen = [index >= self.count("leading_dense_block_count") for index in trunk]
        else:
            chosen = [True] * self.trunk
        in_heads = name not in architectures.HEADS_WITHOUT_INDEXER
        return chosen + [in_heads] * (self.blocks - self.trunk)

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
        key, usual = (
            "attention.sliding_window_pattern",
            architectures.WINDOW_PERIODS.get(self.architecture, 1),
        )
        if not self.window or self.compressing:
            return [bool(self.window)] * self.blocks
        if isinstance(self._metadata.get(key), list):
            return [bool(flag) for flag in self.by_layer(key)]
        period = self.count(key) or abs(usual)
        full = 0 if usual < 0 else period - 1
        return [index % period != full for index in range(self.blocks)]

    @property
    def expert_scale(self) -> bool:
        scale = self.flag("expert_weights_scale", 1)
        return isinstance(scale, float) and bool(scale) and not math.isclose(scale, 1)
