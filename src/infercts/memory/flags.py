"""Reads llama-server's flags, in its own spellings, into a Launch."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct

from infercts.errors import InputError
from infercts.memory.flag_names import OPTIONS, SWITCHES, TWO_VALUES, UNMODELLED
from infercts.memory.flag_settings import MODELLED, takes_value
from infercts.memory.launch import ALL_LAYERS, AUTO_SLOTS, Fit, Launch, Offload
from infercts.memory.units import token_count

_WITHHELD = "?"  # in a fixture, for a value that may be private
_FILES = ("draft_file", "projector_file")
_PRIVATE = ("shards", "repository", "repository_file", "draft_repository", "peers")
_COUNTS = (
    *("context", "batch", "microbatch", "per_slot", "fit_context", "draft_microbatch"),
    *("prompt_cache_mib", "expert_cache_mib"),
)
_WORDS = (
    *("cache_k", "cache_v", "draft_cache_k", "draft_cache_v"),
    *("flash_attention", "fit", "split_mode", "mapped", "lazy"),
)
# How many tokens each method drafts, unless a flag of its own says otherwise.
_NGRAM_DEPTHS = {
    "ngram-mod": 64,
    "ngram-simple": 48,
    "ngram-map-k": 48,
    "ngram-map-k4v": 48,
    "ngram-cache": 8,
}
_DRAFTS = ("simple", "mtp", "eagle3", "dflash", "dflash2", "dspark", "lilicorr")
_SPECULATIONS = ("none", *(f"draft-{kind}" for kind in _DRAFTS), *_NGRAM_DEPTHS)


class Flag(Struct, frozen=True):
    name: str
    values: tuple[str, ...]
    setting: str | None = None  # what it sets; None where the estimate ignores it

    @property
    def words(self) -> list[str]:
        return [self.name, *self.values]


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
        setting, _ = MODELLED.get(name, (None, None))
        at_flag = not rest or bool(re.match(r"--?[A-Za-z]", rest[-1]))
        if setting == "flash_attention" and at_flag:  # older builds took no value
            yield Flag(name, ("on",), setting)
        elif takes_value(name):
            if not rest or (at_flag and setting):
                raise InputError(f"{name} needs a value")
            count = min(2 if name in TWO_VALUES else 1, len(rest))
            yield Flag(name, tuple(rest.pop() for _ in range(count)), setting)
        else:
            values = []
            is_unknown = not setting and name not in SWITCHES
            while is_unknown and rest and not re.match(r"--?[A-Za-z]", rest[-1]):
                values.append(rest.pop())
            yield Flag(name, tuple(values), setting)


def as_server_reads(words: Sequence[str]) -> list[Flag]:
    """With `128k` and `Q8_0`, which llama-server would misread or refuse, spelt its way."""
    flags = []
    for flag in split_flags(words):
        if flag.setting in _COUNTS and (count := token_count(flag.values[0])) is not None:
            flag = Flag(flag.name, (str(count),), flag.setting)
        elif flag.setting in _WORDS:
            flag = Flag(flag.name, tuple(value.lower() for value in flag.values), flag.setting)
        flags.append(flag)
    return flags


def file_name(path: str) -> str:
    """Of a path from any system."""
    return re.split(r"[/\\]", path)[-1]


def sizing_flags(words: Sequence[str]) -> list[str]:
    """Only the flags that bear on memory, with no folder or address: a fixture is for sharing."""
    kept = []
    for flag in split_flags(words):
        if flag.setting in _FILES:
            kept += [flag.name, file_name(flag.values[0])]
        elif flag.setting in _PRIVATE or flag.name in UNMODELLED:
            kept += [flag.name, *(_WITHHELD for _ in flag.values)]
        elif flag.setting and flag.setting != "model_file":
            kept += flag.words
    return kept


def value_of(flag: Flag) -> Any:
    reader = MODELLED[flag.name][1]
    try:
        return reader(*flag.values) if callable(reader) else reader
    except ValueError as problem:
        raise InputError(f"{' '.join(flag.words)}: {problem}") from None


def read_flags(words: Sequence[str], present: Sequence[str] = ()) -> tuple[Launch, list[str]]:
    """The launch, and warnings about flags that the estimate cannot honour.

    `present` names the machine's GPUs, where they are known.
    """
    settings: dict[str, Any] = {}
    warnings = []
    for given, flag in zip(split_flags(words), as_server_reads(words), strict=True):
        if given != flag:
            warnings.append(f"write {' '.join(given.words)} as {flag.values[0]} for llama-server")
        if flag.name in UNMODELLED or (flag.setting and _WITHHELD in flag.values):
            warnings.append(f"{flag.name} changes memory use, and is not modelled")
        elif flag.setting:
            value = value_of(flag)
            adds_up = isinstance(value, list)
            settings[flag.setting] = settings.get(flag.setting, []) + value if adds_up else value
        elif flag.name not in OPTIONS and flag.name not in SWITCHES:
            warnings.append(
                f"{flag.name} is no flag of llama-server's, which refuses it unless it is newer "
                "or a fork; it is taken to size nothing"
            )
    return _launch(settings, present, warnings), list(dict.fromkeys(warnings))


def _launch(settings: dict[str, Any], present: Sequence[str], warnings: list[str]) -> Launch:
    if settings.get("slots") is None:
        settings |= {"slots": AUTO_SLOTS, "unified": True}
    settings.setdefault("unified", False)
    if (per_slot := settings.pop("per_slot", 0)) and "context" not in settings:
        settings["context"] = per_slot * settings["slots"]
    if (devices := settings.pop("projector_devices", None)) is not None:
        settings["projector_on_device"] = bool(devices)
        settings["projector_device"] = next(iter(devices), None)
    settings["shards"] = tuple(settings.get("shards", ()))
    _settle_speculation(settings, warnings)
    _settle_devices(settings, present, warnings)
    _settle_fit(settings)
    for prefix in ("", "draft_"):
        layers = settings.pop(f"{prefix}layers", None)
        overrides = tuple(settings.pop(f"{prefix}overrides", ()))
        settings[f"{prefix}offload"] = Offload(ALL_LAYERS if layers is None else layers, overrides)
    return Launch(**settings)


def _settle_speculation(settings: dict[str, Any], warnings: list[str]) -> None:
    kinds = settings["speculation"] = tuple(settings.get("speculation", ()))
    depths = {kind: settings.pop(kind, usual) for kind, usual in _NGRAM_DEPTHS.items()}
    settings["ngram_depth"] = max((depths.get(kind, 0) for kind in kinds), default=0)
    warnings += [
        f"llama-server refuses --spec-type {kind}: it takes {', '.join(_SPECULATIONS)}"
        for kind in kinds
        if kind not in _SPECULATIONS
    ]


def _settle_fit(settings: dict[str, Any]) -> None:
    usual = Fit()
    targets = settings.pop("fit_targets", usual.targets)
    least = settings.pop("fit_context", usual.least_context)
    several = len(settings["devices"]) > 1
    pins = {
        "-ngl": settings.get("layers") is not None,
        "-ts": several and settings["split"],
        "-sm row": several and settings.get("split_mode") == "row",
        "-ot or --cpu-moe": settings.get("overrides"),
    }
    pinned_by = next((flag for flag, is_given in pins.items() if is_given), None)
    fit = Fit(targets, None if settings.get("context") == 0 else least, pinned_by)
    is_off = settings.get("fit") == "off" or settings.get("split_mode") == "tensor"
    settings["fit"] = None if is_off else fit


def _settle_devices(settings: dict[str, Any], present: Sequence[str], warnings: list[str]) -> None:
    mode, main = settings.get("split_mode"), settings.pop("main_device", 0)
    shares = settings.get("split", ())
    peers = tuple(f"RPC{index}" for index, _ in enumerate(settings.pop("peers", ())))
    if mode in ("row", "tensor"):
        warnings.append(f"--split-mode {mode} is not modelled, and is priced as layer")
    if "devices" not in settings:
        local = present or _cards_spoken_of(settings, max(len(shares), main + 1) - len(peers))
        settings["devices"] = (*peers, *local)
    if mode == "none" and settings["devices"]:
        if main >= len(settings["devices"]):
            raise InputError(f"--main-gpu {main} is not among {', '.join(settings['devices'])}")
        settings["devices"], shares = (settings["devices"][main],), ()
    count = len(settings["devices"])
    if present and any(shares[count:]):
        warnings.append(f"-ts has {len(shares)} shares, and only the first {count} have a device")
    shares = (*shares, *[0.0] * count)[:count]
    settings["split"] = shares if any(shares) else ()


def _cards_spoken_of(settings: dict[str, Any], least: int) -> list[str]:
    """Without -dev or a known machine, there are as many cards as the other flags speak of."""
    names = [rule.device for rule in settings.get("overrides", ())]
    names += [*settings.get("draft_devices", ()), settings.get("projector_device") or ""]
    cards = [re.fullmatch(r"(CUDA|ROCm|Vulkan|SYCL)(\d|1[0-5])", name) for name in names]
    backend = next((card[1] for card in cards if card), "CUDA")
    count = max(least, 1, *(int(card[2]) + 1 for card in cards if card))
    return [f"{backend}{index}" for index in range(count)]
