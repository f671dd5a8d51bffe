"""llama-server's flags that size memory: what each one sets, and how its value is read."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from infercts.errors import unknown
from infercts.memory.flag_names import OPTIONS, ROUTER_OPTIONS, UNMODELLED
from infercts.memory.launch import ALL_LAYERS, EXPERTS, MAX_DEVICES, Override
from infercts.memory.units import CACHE_TYPES, MIB, token_count

_MAX_SLOTS, _MAX_COUNT = 256, 2**31 - 1
_DENSE_FEED_FORWARD = r"\.ffn_(up|down|gate)\."
ON_OFF = {
    **dict.fromkeys(("on", "enabled", "true", "1"), "on"),
    **dict.fromkeys(("off", "disabled", "false", "0"), "off"),
    **dict.fromkeys(("auto", "-1"), "auto"),
}


def _count(text: str, least: int = 0, most: int = _MAX_COUNT) -> int:
    if (count := token_count(text)) is None or not least <= count <= most:
        raise ValueError(f"expected a whole number from {least} to {most}")
    return count


def _signed(text: str) -> int:
    return -1 if re.fullmatch(r"-\d+", text) else _count(text)


def _choice(kind: str, choices: Sequence[str]) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(unknown(kind, text, choices))
        return text.lower()

    return read


def _on_off(text: str) -> str:
    if text.lower() not in ON_OFF:
        raise ValueError("expected on, off or auto")
    return ON_OFF[text.lower()]


def _layers(text: str) -> int | None:
    """None leaves them to --fit."""
    if text in ("auto", "-1"):
        return None
    return ALL_LAYERS if re.fullmatch(r"all|-\d+", text) else _count(text)


def _shares(text: str) -> tuple[float, ...]:
    parts = [part.strip() for part in re.split("[,/]+", text.rstrip(","))]
    if not all(re.fullmatch(r"\d{1,9}\.?\d*|\.\d+", part) for part in parts):
        raise ValueError("expected a number for each device, such as 3,1")
    if len(parts) > MAX_DEVICES:
        raise ValueError(f"it names {len(parts)} devices, and the limit is {MAX_DEVICES}")
    return tuple(map(float, parts))


def _targets(text: str) -> tuple[int, ...]:
    given = tuple(int(size) * MIB for size in _shares(text))
    rest = given[0] if len(given) == 1 else 1024 * MIB
    return given + (rest,) * (MAX_DEVICES - len(given))


def _devices(text: str) -> tuple[str, ...]:
    backends = {name.lower(): name for name in ("CUDA", "ROCm", "Vulkan", "SYCL", "MTL", "RPC")}
    names = []
    for name in () if text == "none" else text.split(","):
        if not (found := re.fullmatch(r"([A-Za-z]+)(\d+)|Metal", name)):
            raise ValueError("expected none, or names such as CUDA0,CUDA1")
        names.append(backends.get(found[1].lower(), found[1]) + found[2] if found[1] else name)
    if len(names) > MAX_DEVICES:
        raise ValueError(f"it names {len(names)} devices, and the limit is {MAX_DEVICES}")
    return tuple(dict.fromkeys(names))


def _overrides(text: str) -> list[Override]:
    overrides = []
    for rule in text.split(","):
        pattern, equals, device = rule.partition("=")
        if not equals:
            raise ValueError("expected PATTERN=DEVICE")
        try:
            re.compile(pattern)
        except (re.error, OverflowError) as problem:
            raise ValueError(f"bad pattern: {problem}") from None
        overrides.append(Override(pattern, device))
    return overrides


def _first_blocks(pattern: str) -> Callable[[str], list[Override]]:
    return lambda text: [Override(pattern, blocks=range(_count(text)))] if _count(text) else []


def _mapped(text: str) -> bool | None:
    mode = _choice("load mode", ("auto", "none", "mmap", "mlock", "mmap+mlock", "dio"))(text)
    return None if mode == "auto" else mode.startswith("mmap")


def _listed(text: str) -> list[str]:
    return text.split(",")


_cache_type = _choice("cache type", CACHE_TYPES)
# Spellings: (the setting, a reader of the flag's value or else the value that the switch sets).
# Lists add up where a flag is repeated. Of other values, the last one counts.
_SETTINGS: dict[str, tuple[str, Any]] = {
    "-m --model": ("model_file", str),
    "--shard --ple": ("shards", _listed),
    "-hf -hfr --hf-repo": ("repository", str),
    "-hff --hf-file": ("repository_file", str),
    "-c --ctx-size": ("context", _count),
    "--kv-unified-per-slot": ("per_slot", _count),
    "-b --batch-size": ("batch", lambda text: _count(text, least=1)),
    "-ub --ubatch-size": ("microbatch", _count),
    "-np --parallel": ("slots", lambda text: None if text == "-1" else _count(text, 1, _MAX_SLOTS)),
    "-kvu --kv-unified": ("unified", True),
    "-no-kvu --no-kv-unified": ("unified", False),
    "-fa --flash-attn": ("flash_attention", _on_off),
    "-ctk --cache-type-k": ("cache_k", _cache_type),
    "-ctv --cache-type-v": ("cache_v", _cache_type),
    "--swa-full": ("full_window", True),
    "-kvo --kv-offload": ("cache_on_device", True),
    "-nkvo --no-kv-offload": ("cache_on_device", False),
    "--embedding --embeddings": ("embeddings", True),
    "--rerank --reranking": ("embeddings", True),
    "-cram --cache-ram": ("prompt_cache_mib", _signed),
    "-ctxcp --ctx-checkpoints --swa-checkpoints": ("checkpoints", lambda t: max(_signed(t), 0)),
    "-fit --fit": ("fit", _on_off),
    "-fitt --fit-target": ("fit_targets", _targets),
    "-fitc --fit-ctx": ("fit_context", _count),
    "-dev --device": ("devices", _devices),
    "--rpc": ("peers", _listed),
    "-ts --tensor-split": ("split", _shares),
    "-sm --split-mode": ("split_mode", _choice("split mode", ("none", "layer", "row", "tensor"))),
    "-mg --main-gpu": ("main_device", lambda text: _count(text, most=MAX_DEVICES - 1)),
    "-ngl --gpu-layers --n-gpu-layers": ("layers", _layers),
    "-ot --override-tensor": ("overrides", _overrides),
    "-cmoe --cpu-moe": ("overrides", [Override(EXPERTS)]),
    "-ncmoe --n-cpu-moe": ("overrides", _first_blocks(EXPERTS)),
    "-ncffn --n-cpu-ffn": ("overrides", _first_blocks(_DENSE_FEED_FORWARD)),
    "--moe-cache-mib": ("expert_cache_mib", _count),
    "--op-offload": ("op_offload", True),
    "--no-op-offload": ("op_offload", False),
    "-lm --load-mode": ("mapped", _mapped),
    "--mmap": ("mapped", True),
    "--no-mmap": ("mapped", False),
    "-dio --direct-io": ("mapped", False),
    "--no-host": ("pinned", False),
    "-lzm --lazy-mode": ("lazy", _on_off),
    "--spec-type": ("speculation", _listed),
    "--spec-default": ("speculation", ["ngram-mod"]),
    "--spec-ngram-mod-n-max": ("ngram-mod", _count),
    "--spec-ngram-simple-size-m": ("ngram-simple", _count),
    "--spec-ngram-map-k-size-m": ("ngram-map-k", _count),
    "--spec-ngram-map-k4v-size-m": ("ngram-map-k4v", _count),
    "--spec-draft-n-max --draft --draft-n --draft-max": (
        "draft_depth",
        lambda text: _count(text, most=_MAX_SLOTS),
    ),
    "-md --model-draft --spec-draft-model": ("draft_file", str),
    "-hfd -hfrd --hf-repo-draft --spec-draft-hf": ("draft_repository", str),
    "-devd --device-draft --spec-draft-device": ("draft_devices", _devices),
    "-ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl": ("draft_layers", _layers),
    "-otd --override-tensor-draft --spec-draft-override-tensor": ("draft_overrides", _overrides),
    "-cmoed --cpu-moe-draft --spec-draft-cpu-moe": ("draft_overrides", [Override(EXPERTS)]),
    "-ncmoed --n-cpu-moe-draft --spec-draft-n-cpu-moe --spec-draft-ncmoe": (
        "draft_overrides",
        _first_blocks(EXPERTS),
    ),
    "--spec-draft-n-ubatch": ("draft_microbatch", _count),
    "-ctkd --cache-type-k-draft --spec-draft-type-k": ("draft_cache_k", _cache_type),
    "-ctvd --cache-type-v-draft --spec-draft-type-v": ("draft_cache_v", _cache_type),
    "-mm --mmproj": ("projector_file", str),
    "--mmproj-auto": ("finds_projector", True),
    "--no-mmproj --no-mmproj-auto": ("finds_projector", False),
    "--mmproj-offload": ("projector_on_device", True),
    "--no-mmproj-offload": ("projector_on_device", False),
    "-mmdev --mmproj-device": ("projector_devices", _devices),
}
MODELLED = {name: meaning for names, meaning in _SETTINGS.items() for name in names.split()}
FIRST_SPELLING = {name: names.split()[0] for names in _SETTINGS for name in names.split()}


def takes_value(flag: str) -> bool:
    return callable(MODELLED[flag][1]) if flag in MODELLED else flag in OPTIONS


def bears_on_memory(flag: str) -> bool:
    return flag in MODELLED or flag in UNMODELLED or flag in ROUTER_OPTIONS
