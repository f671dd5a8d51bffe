"""The launch that a log shows: its flags as --fit left them, and the devices that it ran on."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from infercts.memory.flags import as_server_reads, read_flags
from infercts.memory.launch import Launch, backend_of, is_host_buffer
from infercts.memory.logs.compare import on_logged_devices
from infercts.memory.logs.records import Load

_NAMING_THE_MODEL = ("model_file", "repository", "repository_file", "fit")


def logged_flags(load: Load) -> list[str]:
    """The log's own command, or else what its settings say of it."""
    if load.args is not None:
        return load.args
    if not load.contexts:  # mapped weights take no buffer that the host could refuse
        failed = load.failed
        is_unmapped = failed and failed.kind == "model" and is_host_buffer(failed.buffer)
        return ["--load-mode", "none"] if is_unmapped else []
    context = load.contexts[0]
    settings = {
        "-c": context.n_ctx,
        "-b": context.n_batch,
        "-ub": context.n_ubatch,
        "-np": context.n_seq_max,
        "-fa": {"enabled": "on", "disabled": "off"}.get(context.flash_attn or ""),
        "-ctk": context.type_k,
        "-ctv": context.type_v or context.type_k,
        "-ngl": load.gpu_layers,
        "--n-cpu-moe": _overflowing(load),
        "--spec-type": "draft-mtp" if context.n_rs_seq else None,
        "--spec-draft-n-max": context.n_rs_seq or None,
        "-md": load.draft and load.draft.file,
    }
    caches = [buffer.buffer for buffer in load.buffers if buffer.kind == "kv"]
    weights = {buffer.buffer for buffer in load.buffers if buffer.kind == "model"}
    switches = {
        "-kvu": context.kv_unified,
        "--swa-full": context.swa_full,
        "-nkvo": caches and all(map(is_host_buffer, caches)) and (load.gpu_layers or 0) > 1,
        "--load-mode none": any(name.endswith("_Host") for name in weights),
    }
    return _words(settings) + " ".join(name for name, is_on in switches.items() if is_on).split()


def pinned_flags(words: Sequence[str], load: Load) -> list[str]:
    """Without the model, and with --fit off and whatever it chose written out."""
    launch = read_flags(words)[0]
    flags = [flag for flag in as_server_reads(words) if flag.setting not in _NAMING_THE_MODEL]
    chosen: dict[str, object] = {}
    if launch.fit and not launch.context:
        logged = load.contexts[0].n_ctx if load.contexts else load.fit and load.fit.n_ctx
        flags = [flag for flag in flags if not logged or flag.setting != "context"]
        chosen["-c"] = logged
    if launch.fit and not launch.fit.pinned_by:
        is_partial = (load.gpu_layers or 0) <= _blocks(load)
        chosen |= {
            "-ngl": load.gpu_layers if is_partial else None,
            "--n-cpu-moe": _overflowing(load),
        }
    return [word for flag in flags for word in flag.words] + _words(chosen) + ["--fit", "off"]


def _blocks(load: Load) -> int:
    blocks = load.model.shape.get("block_count")
    return blocks if isinstance(blocks, int) else load.gpu_layers or 0


def _overflowing(load: Load) -> int | None:
    """--fit spills the last blocks' experts, which take the same room as the first blocks'."""
    return sum(load.fit.overflowing.values()) or None if load.fit else None


def _words(settings: Mapping[str, object]) -> list[str]:
    return [word for pair in settings.items() if pair[1] is not None for word in map(str, pair)]


def where_it_ran(launch: Launch, load: Load) -> Launch:
    """Without buffer lines, a log names only the device that failed and those that it found."""
    if load.buffers or not load.failed:
        return on_logged_devices(launch, load)
    failed = load.failed.buffer
    backend, number = backend_of(failed), failed.removeprefix(backend_of(failed))
    if failed == "CPU" and load.model.architecture and not load.free_mib and not load.devices:
        return replace(launch, devices=(), split=())  # so full a log would have named a GPU
    if is_host_buffer(failed) or (failed in launch.devices and len(launch.devices) > 1):
        return launch
    found = [device for device in load.free_mib if backend_of(device) == backend]
    if failed not in found or launch.split_mode == "none":
        count = max(int(number or 0) + 1, len(launch.devices))
        is_alone = not number or launch.split_mode == "none"
        found = [failed] if is_alone else [f"{backend}{n}" for n in range(count)]
    free = tuple(float(load.free_mib.get(device, 0)) for device in found)
    split = launch.split if len(launch.split) == len(found) else free if all(free) else ()
    return replace(launch, devices=tuple(found), split=split)
