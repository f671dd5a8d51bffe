"""The lines of a load that goes well: its model, devices, settings and buffers."""

import re
from typing import Any

from infercts.memory.flags import file_name
from infercts.memory.logs.processes import Process
from infercts.memory.logs.rules import SIZE, Rules, as_float

RULES = Rules()
_CONTEXT = r"llama_(?:context|new_context_with_model|init_from_model): +"


@RULES.on(
    "buffer size",
    rf"\b(\w+)(?:\(\))?: (\S{{0,60}}[^\s:]) ([\w -]{{0,40}}?)buffer size = ?{SIZE} Mi?B",
)
def _buffer(process: Process, function: str, name: str, label: str, size: str) -> None:
    label = label.strip()
    if name == "params":  # an early projector's weights, whose size the line before has given
        _projector_weights(process, size)
        return
    if function.endswith("compute_meta") or function.startswith("clip"):
        process.now.add_projector("compute", name, as_float(size))
        return
    if label.startswith("DSV4"):  # the state of a compressor
        label = "RS"
    if label == "model" or (not label and function.endswith("load_tensors")):
        if process.now.has_all_weights:  # the lines between two loads were cut
            process.start_next()
        label = "model"
    process.now.add_buffer(label, name, as_float(size))


@RULES.on(
    "loaded meta data",
    r"loaded meta data with \d+ key-value pairs and (\d{1,9}) tensors from ?(.*)",
)
def _header(process: Process, tensors: str, path: str) -> None:
    if not process.now.expects_draft:
        process.end_earlier_load()
    model = process.now.begin_model()
    model.tensors = int(tensors)
    model.file = file_name(path.partition(" (version")[0]) or None


@RULES.on("- kv ", r"- kv +\d+: +(\S+) +\S+ += (.*)")
def _dumped(process: Process, key: str, text: str) -> None:
    process.now.described.dumped(key, text)


@RULES.on(
    "print_info: |print_meta: ",
    r"\b(?:print_info|llm_load_print_meta): ([\w.]+(?: \w+)?) *= *(.*)",
)
def _printed(process: Process, name: str, text: str) -> None:
    if name == "arch" and process.now.described.model.architecture:
        _header(process, "0", "")
        process.now.described.model.tensors = None
    process.now.described.printed(name, text)


@RULES.on("vocab only", r"vocab only - skipping tensors")
def _vocabulary_only(process: Process) -> None:
    process.now.described.is_dry = True


@RULES.on("loading draft model|draft context", r"(loading draft model)|creating MTP draft context")
def _draft(process: Process, from_file: str | None) -> None:
    process.now.announce_draft(from_file=bool(from_file))


@RULES.on("loading model '", r"loading model '(.{0,1000})'")
def _server_loads(process: Process, path: str) -> None:
    process.end_earlier_load()
    process.now.described.model.file = file_name(path)


@RULES.on("offloaded ", r"offloaded (\d{1,5})/\d+ layers to GPU")
def _offloaded(process: Process, layers: str) -> None:
    if not process.now.in_draft:
        process.now.load.gpu_layers = int(layers)


@RULES.on(
    "llama_context: |_with_model: |_from_model: ",
    _CONTEXT
    + r"(n_ctx|n_ctx_seq|n_seq_max|n_u?batch|n_rs_seq|flash_attn|mla_attn|kv_unified) += (\w+)",
)
def _setting(process: Process, name: str, text: str) -> None:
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
        process.now.load.program = "ik_llama.cpp"
    process.now.set_context(name, value)


@RULES.on("fused_moe", r"fused_moe += ")
def _fork(process: Process) -> None:
    process.now.load.program = "ik_llama.cpp"


@RULES.on("Flash Attention", r"Flash Attention (?:.{0,80}set to )?(enabled|disabled)")
def _resolved(process: Process, state: str) -> None:
    process.now.context.flash_attn_resolved = state


@RULES.on("K (|c^KV (", r", (?:K|c\^KV) \((\w+)\):(?:.{0,40}?, V \((\w+)\):(?! 0\.00))?")
def _cache_types(process: Process, k: str, v: str | None) -> None:
    if not (context := process.now.context).type_k:
        context.type_k, context.type_v = k.lower(), v and v.lower()


@RULES.on(" SWA ", r"using (full-size) SWA cache|creating +SWA KV cache")
def _window(process: Process, full: str | None) -> None:
    process.now.context.swa_full = bool(full or process.now.context.swa_full)


@RULES.on("CLIP using", r"CLIP using (\S+) backend")
def _projector(process: Process, device: str) -> None:
    is_numbered = device not in ("CUDA", "ROCm", "SYCL", "Vulkan")  # early builds take the first
    process.now.begin_projector(device if is_numbered else f"{device}0")


@RULES.on("compute allocated", rf"\bclip\w*: compute allocated memory: {SIZE} Mi?B")
def _projector_compute(process: Process, size: str) -> None:
    process.now.add_projector("compute", None, as_float(size))


@RULES.on("model size:", rf"model size: +{SIZE} Mi?B")
def _projector_weights(process: Process, size: str) -> None:
    process.now.add_projector("weights", None, as_float(size))


@RULES.on(
    "build",
    r'(?:\bbuild(?::| =|_info:)? b?|"build":|build=)(\d{1,6})(?: \(|-\w|,"| commit)',
)
def _build(process: Process, number: str) -> None:
    if process.now.has_ended:
        process.start_next()
    process.now.load.build = int(number)


@RULES.on("MiB free", r"- (\w+) *: (.{1,200}) \((\d{1,9}) MiB, (\d{1,9}) MiB free\)")
def _listed_device(process: Process, name: str, description: str, total: str, free: str) -> None:
    if name not in ("CPU", "BLAS"):
        process.end_earlier_load()
        process.now.name_device(None if name.startswith("RPC") else description)
        process.now.load.total_mib[name], process.now.load.free_mib[name] = int(total), int(free)


@RULES.on(
    "MiB free",
    r"using device (\w+)(?: \((.{1,200}?)\)(?: \([^()]{0,80}\))?)? - (\d{1,9}) MiB free",
)
def _used_device(process: Process, name: str, description: str | None, free: str) -> None:
    process.now.name_device(None if name.startswith("RPC") else description)
    if not process.now.load.buffers:
        process.now.load.free_mib[name] = int(free)


@RULES.on(
    "Device |ggml_vulkan: |found device",
    r"Device \d+: (.{1,200}?), (?:compute capability|gfx)"
    r"|ggml_vulkan: \d+ = (.{1,200}?) \||found device: (.{1,200})",
)
def _found_device(process: Process, *descriptions: str | None) -> None:
    process.now.name_device(next(filter(None, descriptions)))


@RULES.on("MoE cache size", rf"(?<!\S)(\S+) MoE cache size = {SIZE} MiB")
def _expert_cache(process: Process, name: str, size: str) -> None:
    process.now.add_buffer("MoE cache", name, as_float(size))


@RULES.on("context size reduced", r"context size reduced from \d+ to (\d{1,10})")
def _fitted_context(process: Process, cells: str) -> None:
    process.now.fit.n_ctx = int(cells)


@RULES.on(
    " layers",
    r"fit\w*: - (\w+) \(.*\): (\d{1,4}) layers(?: \( ?(\d{1,4}) overflowing\))?, \d+ MiB used",
)
def _fitted_layers(process: Process, device: str, layers: str, overflowing: str | None) -> None:
    process.now.fit.layers[device] = int(layers)
    if overflowing:
        process.now.fit.overflowing[device] = int(overflowing)


@RULES.on(
    "model loaded|runner started",
    r": model loaded|llama runner started",
)
def _loaded(process: Process) -> None:
    process.now.serve()
