"""Reads llama-server's flags, in its own spellings, into a Launch."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from msgspec import Struct

from infercts.errors import InputError, unknown
from infercts.memory import flag_names
from infercts.memory.launch import ALL_LAYERS, AUTO_SLOTS, EXPERTS, Launch, Offload, Override
from infercts.memory.units import CACHE_TYPES, token_count

_MAX_SLOTS, _MAX_DEVICES, _MAX_COUNT = 256, 16, 2**31 - 1
_DENSE_FEED_FORWARD = r"\.ffn_(up|down|gate)\."
_SPECULATIONS = ("none", "draft-simple", "draft-mtp")
_ON_OFF = {
    **dict.fromkeys(("on", "enabled", "true", "1"), "on"),
    **dict.fromkeys(("off", "disabled", "false", "0"), "off"),
    **dict.fromkeys(("auto", "-1"), "auto"),
}


class Flag(Struct, frozen=True):
    name: str
    values: tuple[str, ...]
    setting: str | None = None  # what it sets; None where the estimate ignores it

    @property
    def words(self) -> list[str]:
        return [self.name, *self.values]


def _count(text: str, least: int = 0, most: int = _MAX_COUNT) -> int:
    if (count := token_count(text)) is None or not least <= count <= most:
        raise ValueError(f"expected a whole number from {least} to {most}")
    return count


def _choice(kind: str, choices: Sequence[str]) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(unknown(kind, text, choices))
        return text.lower()

    return read


def _on_off(text: str) -> str:
    if text.lower() not in _ON_OFF:
        raise ValueError("expected on, off or auto")
    return _ON_OFF[text.lower()]


def _layers(text: str) -> int:
    return ALL_LAYERS if re.fullmatch(r"auto|all|-\d+", text) else _count(text)


def _shares(text: str) -> tuple[float, ...]:
    parts = re.split("[,/]+", text)
    if not all(re.fullmatch(r"\d{1,9}\.?\d*|\.\d+", part) for part in parts):
        raise ValueError("expected shares such as 3,1")
    return tuple(map(float, parts))


def _devices(text: str) -> tuple[str, ...]:
    names = () if text == "none" else tuple(dict.fromkeys(text.split(",")))
    if not all(re.fullmatch(r"[A-Za-z]+\d+|Metal", name) for name in names):
        raise ValueError("expected none, or names such as CUDA0,CUDA1")
    return names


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
    return lambda text: [Override(pattern, below_block=_count(text))] if _count(text) else []


_cache_type = _choice("cache type", CACHE_TYPES)
_load_mode = _choice("load mode", ("auto", "none", "mmap", "mlock", "mmap+mlock", "dio"))
# Spellings: (the setting, a reader of the flag's value or else the value that the switch sets).
_SETTINGS: dict[str, tuple[str, Any]] = {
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
    "--embedding --embeddings --rerank --reranking": ("embeddings", True),
    "-dev --device": ("devices", _devices),
    "-ts --tensor-split": ("split", _shares),
    "-sm --split-mode": ("split_mode", _choice("split mode", ("none", "layer", "row", "tensor"))),
    "-mg --main-gpu": ("main_device", lambda text: _count(text, most=_MAX_DEVICES - 1)),
    "-ngl --gpu-layers --n-gpu-layers": ("layers", _layers),
    "-ot --override-tensor": ("overrides", _overrides),
    "-cmoe --cpu-moe": ("overrides", [Override(EXPERTS)]),
    "-ncmoe --n-cpu-moe": ("overrides", _first_blocks(EXPERTS)),
    "-ncffn --n-cpu-ffn": ("overrides", _first_blocks(_DENSE_FEED_FORWARD)),
    "--op-offload": ("op_offload", True),
    "--no-op-offload": ("op_offload", False),
    "-lm --load-mode": ("mapped", lambda text: _load_mode(text).startswith(("auto", "mmap"))),
    "--mmap": ("mapped", True),
    "--no-mmap -dio --direct-io": ("mapped", False),
    "--no-host": ("pinned", False),
    "-lzm --lazy-mode": ("lazy", _on_off),
    "-fit --fit": ("fit", _on_off),
    "--spec-type": ("speculation", lambda text: text.split(",")),
    "--spec-draft-n-max --draft --draft-n --draft-max": (
        "draft_depth",
        lambda text: _count(text, most=_MAX_SLOTS),
    ),
    "-md --model-draft --spec-draft-model": ("draft_file", str),
    "-ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl": ("draft_layers", _layers),
    "-otd --override-tensor-draft --spec-draft-override-tensor": ("draft_overrides", _overrides),
    "-cmoed --cpu-moe-draft --spec-draft-cpu-moe": ("draft_overrides", [Override(EXPERTS)]),
    "-ncmoed --n-cpu-moe-draft --spec-draft-n-cpu-moe --spec-draft-ncmoe": (
        "draft_overrides",
        _first_blocks(EXPERTS),
    ),
    "-ctkd --cache-type-k-draft --spec-draft-type-k": ("draft_cache_k", _cache_type),
    "-ctvd --cache-type-v-draft --spec-draft-type-v": ("draft_cache_v", _cache_type),
    "-mm --mmproj": ("projector_file", str),
    "--no-mmproj --no-mmproj-auto": ("no_projector", True),
    "--mmproj-offload": ("projector_on_device", True),
    "--no-mmproj-offload": ("projector_on_device", False),
}
_MODELLED = {name: meaning for names, meaning in _SETTINGS.items() for name in names.split()}
_OPTIONS = flag_names.INERT_OPTIONS | flag_names.UNMODELLED_OPTIONS
_SWITCHES = flag_names.INERT_SWITCHES | flag_names.UNMODELLED_SWITCHES
_UNMODELLED = flag_names.UNMODELLED_OPTIONS | flag_names.UNMODELLED_SWITCHES


def split_flags(words: Sequence[str]) -> Iterator[Flag]:
    """Each flag with its values. `--name=value` becomes two words, as the server needs."""
    rest = list(reversed(words))
    while rest:
        name = rest.pop()
        if not name.startswith("-"):
            raise InputError(f"expected a llama-server flag, and found {name!r}")
        name, equals, attached = name.partition("=")
        rest += [attached] if equals else []
        name = name.replace("_", "-") if name.startswith("--") else name
        setting, reader = _MODELLED.get(name, (None, None))
        at_flag = not rest or bool(re.match(r"--?[A-Za-z]", rest[-1]))
        if setting == "flash_attention" and at_flag:  # older builds took no value
            yield Flag(name, ("on",), setting)
        elif callable(reader) or name in _OPTIONS:
            if not rest or (at_flag and setting):
                raise InputError(f"{name} needs a value")
            yield Flag(name, (rest.pop(),), setting)
        else:
            values = []
            is_unknown = not setting and name not in _SWITCHES
            while is_unknown and rest and not re.match(r"--?[A-Za-z]", rest[-1]):
                values.append(rest.pop())
            yield Flag(name, tuple(values), setting)


def as_server_reads(words: Sequence[str]) -> list[Flag]:
    """With `128k` and `Q8_0`, which llama-server would misread or refuse, spelt its way."""
    flags = []
    for flag in split_flags(words):
        if flag.setting in ("context", "batch", "microbatch") or "cache_" in (flag.setting or ""):
            values = (str(_value(flag)),) if flag.values else ()
            flag = Flag(flag.name, values, flag.setting)
        flags.append(flag)
    return flags


def file_name(path: str) -> str:
    """Of a path from any system."""
    return re.split(r"[/\\]", path)[-1]


def sizing_flags(words: Sequence[str]) -> list[str]:
    """Only the flags that bear on memory, without folders: a fixture is for sharing."""
    kept = []
    for flag in split_flags(words):
        if flag.setting in ("draft_file", "projector_file"):
            kept += [flag.name, file_name(flag.values[0])]
        elif flag.setting:
            kept += flag.words
        elif flag.name in _UNMODELLED:
            kept += [flag.name, *("?" for _ in flag.values)]
    return kept


def _value(flag: Flag) -> Any:
    reader = _MODELLED[flag.name][1]
    try:
        return reader(*flag.values) if callable(reader) else reader
    except ValueError as problem:
        raise InputError(f"{' '.join(flag.words)}: {problem}") from None


def read_flags(words: Sequence[str]) -> tuple[Launch, list[str]]:
    """The launch, and warnings about flags that the estimate cannot honour."""
    settings: dict[str, Any] = {}
    warnings = []
    for given, flag in zip(split_flags(words), as_server_reads(words), strict=True):
        if given != flag:
            warnings.append(f"write {' '.join(given.words)} as {flag.values[0]} for llama-server")
        if flag.setting:
            value = _value(flag)
            adds_up = isinstance(value, list)
            settings[flag.setting] = settings.get(flag.setting, []) + value if adds_up else value
        elif flag.name in _UNMODELLED:
            warnings.append(f"{flag.name} changes memory use, and is not modelled")
        elif flag.name not in _OPTIONS and flag.name not in _SWITCHES:
            warnings.append(f"{flag.name} is not a flag known here, so it is taken to size nothing")
    return _launch(settings, warnings), list(dict.fromkeys(warnings))


def _launch(settings: dict[str, Any], warnings: list[str]) -> Launch:
    if settings.pop("fit", "off") != "off":
        warnings.append("--fit on is not modelled: it changes unset flags to suit the free memory")
    if settings.get("slots") is None:
        settings |= {"slots": AUTO_SLOTS, "unified": True}
    settings.setdefault("unified", False)
    if (per_slot := settings.pop("per_slot", 0)) and "context" not in settings:
        settings["context"] = per_slot * settings["slots"]
    if settings.pop("no_projector", False):
        settings.pop("projector_file", None)
    for prefix in ("", "draft_"):
        layers = settings.pop(f"{prefix}layers", ALL_LAYERS)
        settings[f"{prefix}offload"] = Offload(
            layers, tuple(settings.pop(f"{prefix}overrides", ()))
        )
    kinds = settings["speculation"] = tuple(settings.get("speculation", ()))
    warnings += [
        f"--spec-type {kind} is not modelled" for kind in kinds if kind not in _SPECULATIONS
    ]
    _settle_devices(settings, warnings)
    return Launch(**settings)


def _settle_devices(settings: dict[str, Any], warnings: list[str]) -> None:
    """Without -dev, there are as many CUDA cards as the other flags speak of."""
    mode, main = settings.pop("split_mode", "layer"), settings.pop("main_device", 0)
    shares = settings.get("split", ())
    if len(shares) > _MAX_DEVICES:
        raise InputError(f"-ts names {len(shares)} devices, and the limit is {_MAX_DEVICES}")
    if mode in ("row", "tensor"):
        warnings.append(f"--split-mode {mode} is not modelled, and is priced as layer")
    if "devices" not in settings:
        rules = settings["offload"].overrides
        named = [int(r.device[4:]) for r in rules if re.fullmatch(r"CUDA(\d|1[0-5])", r.device)]
        count = max(len(shares), main + 1, *(index + 1 for index in named))
        settings["devices"] = tuple(f"CUDA{index}" for index in range(count))
    if mode == "none" and settings["devices"]:
        if main >= len(settings["devices"]):
            raise InputError(f"--main-gpu {main} is not among the devices of -dev")
        settings["devices"], shares = (settings["devices"][main],), ()
    count = len(settings["devices"])
    shares = (*shares, *[0.0] * count)[:count]
    settings["split"] = shares if any(shares) else ()
