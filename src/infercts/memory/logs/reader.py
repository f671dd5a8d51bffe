"""Turns a log of llama.cpp, ollama or ik_llama.cpp into its loads."""

import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from infercts.errors import InputError
from infercts.memory.flags import file_name, sizing_flags
from infercts.memory.logs.lines import LogLines
from infercts.memory.logs.loading import Loading
from infercts.memory.logs.records import FORMAT, Fixture, Load, Provenance
from infercts.memory.units import mib

MAX_LOADS = 1000
_SIZE = r"(\d{1,10}(?:[.,]\d+)?)"
_CONTEXT = r"llama_(?:context|new_context_with_model|init_from_model): +"

# (words that such a line must hold, its pattern, what to do with the pattern's groups)
_RULES: list[tuple[tuple[str, ...], re.Pattern[str], Callable[..., None]]] = []


def _on(keywords: str, pattern: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    def register(handler: Callable[..., None]) -> Callable[..., None]:
        _RULES.append((tuple(keywords.split("|")), re.compile(pattern), handler))
        return handler

    return register


def read_log(path: Path) -> Fixture:
    """Raises InputError if the log has no buffer line."""
    provenance, loads = read_loads(path)
    if not (loads := [load for load in loads if load.buffers]):
        raise InputError(
            f"{path}: it has no llama.cpp buffer lines. Recent builds print them only at a higher "
            "verbosity: rerun llama-server with -lv 4. Models on ollama's own engine print none"
        )
    return Fixture(FORMAT, provenance, loads)


def read_loads(path: Path) -> tuple[Provenance, list[Load]]:
    """Also those with no buffer line, such as a failure at the default verbosity."""
    reader = _Reader()
    lines = LogLines(path, sorted({word for words, _, _ in _RULES for word in words}))
    for line in lines:
        for words, pattern, handle in _RULES:
            if any(map(line.__contains__, words)) and (found := pattern.search(line)):
                handle(reader, *found.groups())
                break
        if len(reader.loads) > MAX_LOADS or reader.now.is_oversized:
            raise InputError(
                f"{path}: over {MAX_LOADS} loads, or buffers in one load, is the limit"
            )
    reader.start_next()
    return Provenance(log=path.name, sha256=lines.digest.hexdigest()), reader.loads


def _float(text: str) -> float:
    return float(text.replace(",", "."))


def _command_flags(text: str) -> list[str] | None:
    """None where the command cannot be read whole, as when PowerShell has cut it short."""
    if text.endswith(("...", "\\")):
        return None
    text = re.split(r" (?:\d?>|[|&])", text)[0]  # the shell's part
    try:
        return sizing_flags(shlex.split(text.replace("\\", "/") if ":\\" in text else text))
    except ValueError:
        return None


class _Reader:
    def __init__(self) -> None:
        self.loads: list[Load] = []
        self.now = Loading()

    def start_next(self) -> None:
        if load := self.now.finished():
            self.loads.append(load)
        self.now = self.now.successor()

    def _end_earlier_load(self) -> None:
        if self.now.has_begun:
            self.start_next()

    @_on(
        "buffer size",
        rf"\b(\w+)(?:\(\))?: (\S{{0,60}}[^\s:]) ([\w -]{{0,40}}?)buffer size = ?{_SIZE} Mi?B",
    )
    def _buffer(self, function: str, name: str, label: str, size: str) -> None:
        label = label.strip()
        if function.endswith("compute_meta") or function.startswith("clip"):
            self.now.add_projector("compute", name, _float(size))
            return
        if label == "model" or (not label and function.endswith("load_tensors")):
            if self.now.has_all_weights:  # the lines between two loads were cut
                self.start_next()
            label = "model"
        self.now.add_buffer(label, name, _float(size))

    @_on(
        "loaded meta data",
        r"loaded meta data with \d+ key-value pairs and (\d{1,9}) tensors from ?(.*)",
    )
    def _header(self, tensors: str, path: str) -> None:
        if not self.now.expects_draft:
            self._end_earlier_load()
        model = self.now.begin_model()
        model.tensors = int(tensors)
        model.file = file_name(path.partition(" (version")[0]) or None

    @_on("- kv ", r"- kv +\d+: +(\S+) +\S+ += (.*)")
    def _dumped(self, key: str, text: str) -> None:
        self.now.described.dumped(key, text)

    @_on(
        "print_info: |print_meta: ",
        r"\b(?:print_info|llm_load_print_meta): ([\w.]+(?: \w+)?) *= *(.*)",
    )
    def _printed(self, name: str, text: str) -> None:
        if name == "arch" and self.now.described.model.architecture:
            self._header("0", "")
            self.now.described.model.tensors = None
        self.now.described.printed(name, text)

    @_on("vocab only", r"vocab only - skipping tensors")
    def _vocabulary_only(self) -> None:
        self.now.described.is_dry = True

    @_on("loading draft model|draft context", r"(loading draft model)|creating MTP draft context")
    def _draft(self, from_file: str | None) -> None:
        self.now.announce_draft(from_file=bool(from_file))

    @_on("loading model '", r"loading model '(.{0,1000})'")
    def _server_loads(self, path: str) -> None:
        self._end_earlier_load()
        self.now.described.model.file = file_name(path)

    @_on("offloaded ", r"offloaded (\d{1,5})/\d+ layers to GPU")
    def _offloaded(self, layers: str) -> None:
        if not self.now.in_draft:
            self.now.load.gpu_layers = int(layers)

    @_on(
        "llama_context: |_with_model: |_from_model: ",
        _CONTEXT
        + r"(n_ctx|n_ctx_seq|n_seq_max|n_u?batch|n_rs_seq|flash_attn|mla_attn|kv_unified) += (\w+)",
    )
    def _setting(self, name: str, text: str) -> None:
        value: Any = text
        if name == "kv_unified":
            value = text in ("true", "1")
        elif name == "flash_attn":
            value = {"0": "disabled", "1": "enabled"}.get(text, text.lower())
        elif not re.fullmatch(r"[0-9]{1,10}", text) or (
            not (value := int(text)) and name in ("n_ctx", "n_seq_max")
        ):
            return
        if name == "mla_attn":
            self.now.load.program = "ik_llama.cpp"
        self.now.set_context(name, value)

    @_on("fused_moe", r"fused_moe += ")
    def _fork(self) -> None:
        self.now.load.program = "ik_llama.cpp"

    @_on("Flash Attention", r"Flash Attention (?:.{0,80}set to )?(enabled|disabled)")
    def _resolved(self, state: str) -> None:
        self.now.context.flash_attn_resolved = state

    @_on("K (|c^KV (", r", (?:K|c\^KV) \((\w+)\):(?:.{0,40}?, V \((\w+)\):(?! 0\.00))?")
    def _cache_types(self, k: str, v: str | None) -> None:
        if not (context := self.now.context).type_k:
            context.type_k, context.type_v = k.lower(), v and v.lower()

    @_on(" SWA ", r"using (full-size) SWA cache|creating +SWA KV cache")
    def _window(self, full: str | None) -> None:
        self.now.context.swa_full = bool(full or self.now.context.swa_full)

    @_on("CLIP using", r"CLIP using (\S+) backend")
    def _projector(self, device: str) -> None:
        self.now.begin_projector(device)

    @_on("model size:", rf"model size: +{_SIZE} Mi?B")
    def _projector_weights(self, size: str) -> None:
        self.now.add_projector("weights", None, _float(size))

    @_on(
        "build",
        r'(?:\bbuild(?::| =|_info:)? b?|"build":|build=)(\d{1,6})(?: \(|-\w|,"| commit)',
    )
    def _build(self, number: str) -> None:
        if self.now.has_ended:
            self.start_next()
        self.now.load.build = int(number)

    @_on(
        "llama-server",
        r'(?<!\S)(?:[#$+] |argv: |cmd=("?))\S{0,500}llama-server(?:\.exe)?"? +(-.*)',
    )
    def _command(self, quote: str | None, text: str) -> None:
        self._end_earlier_load()
        if (flags := _command_flags(text.removesuffix(quote or ""))) is not None:
            self.now.load.args = flags

    @_on("source=", r"level=\w+ source=\w+\.go")
    def _ollama(self) -> None:
        self.now.load.program = "ollama"

    @_on("MiB free", r"- (\w+) *: (.{1,200}) \((\d{1,9}) MiB, (\d{1,9}) MiB free\)")
    def _listed_device(self, name: str, description: str, total: str, free: str) -> None:
        if name not in ("CPU", "BLAS"):
            self._end_earlier_load()
            self.now.name_device(description)
            self.now.load.total_mib[name], self.now.load.free_mib[name] = int(total), int(free)

    @_on(
        "MiB free",
        r"using device (\w+)(?: \((.{1,200}?)\)(?: \([^()]{0,80}\))?)? - (\d{1,9}) MiB free",
    )
    def _used_device(self, name: str, description: str | None, free: str) -> None:
        self.now.name_device(description)
        if not self.now.load.buffers:
            self.now.load.free_mib[name] = int(free)

    @_on(
        "Device |ggml_vulkan: |found device",
        r"Device \d+: (.{1,200}?), (?:compute capability|gfx)"
        r"|ggml_vulkan: \d+ = (.{1,200}?) \||found device: (.{1,200})",
    )
    def _found_device(self, *descriptions: str | None) -> None:
        self.now.name_device(next(filter(None, descriptions)))

    @_on("alloc", rf"allocating {_SIZE} MiB on device (\d{{1,2}}): \w+ failed")
    def _device_refused(self, size: str, index: str) -> None:
        self.now.refuse(self.now.device_named(index), _float(size))

    @_on("alloc", r"(gallocr\w{0,40})?: failed to allocate (\S+) buffer of size (\d{1,15})")
    def _buffer_refused(self, by_graph: str | None, name: str, size: str) -> None:
        self.now.refuse(name, mib(int(size)))
        if by_graph:
            self.now.refused_was("compute")

    @_on(
        "alloc",
        r"(?:(Device memory) allocation|failed to allocate buffer) of size (\d{1,15})",
    )
    def _bytes_refused(self, on_device: str | None, size: str) -> None:
        self.now.refuse("Vulkan0" if on_device else "CPU", mib(int(size)))

    @_on("alloc", rf"failed to allocate buffer, size = +{_SIZE} MiB")
    def _metal_refused(self, size: str) -> None:
        self.now.refuse("MTL0", _float(size))

    @_on(
        "alloc|llama_kv_cache_init()",
        r"failed to allocate (?:buffer for )?(kv|rs|compute|output)\b"
        r"|(unable) to allocate \S+ buffer",
    )
    def _what_was_refused(self, kind: Any, weights: str | None) -> None:
        self.now.refused_was("model" if weights else kind)
        if weights or kind != "compute":
            self.now.fail(None)

    @_on(
        "out of memory|OutOfDeviceMemory",
        r"(?:CUDA|ROCm|HIP) error: out of memory|what\(\).{0,200}OutOfDeviceMemory",
    )
    def _scratch_refused(self) -> None:
        self.now.refuse_scratch()

    @_on("current device", r"current device: (\d{1,2}),")
    def _scratch_device(self, index: str) -> None:
        if (failed := self.now.load.failed) and failed.kind == "scratch":
            failed.buffer = self.now.device_named(index)

    @_on(
        "failed to",
        r"failed to (?:create MTP|create draft|load draft|load (multimodal)) (?:context|model)",
    )
    def _second_part_failed(self, projector: str | None) -> None:
        self.now.fail(None)
        if projector:
            self.now.refused_was("projector")
        elif self.now.load.failed:
            self.now.load.failed.context = "draft"

    @_on(
        "error loading model|failed to|_from_model: ",
        r"(?:error loading model|failed to initialize the context): (.+)"
        r"|_from_model: (.{0,200}(?:requires|does not).*)|failed to (?:create.context|load model)",
    )
    def _failed(self, *causes: str | None) -> None:
        self.now.fail(next(filter(None, causes), None))

    @_on("model loaded|runner started", r": model loaded|llama runner started")
    def _loaded(self) -> None:
        self.now.is_serving = True
