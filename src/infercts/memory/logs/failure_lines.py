"""The lines in which llama.cpp, a backend or a driver says that something went wrong."""

from typing import Any

from infercts.memory.logs.processes import Process
from infercts.memory.logs.records import Failure
from infercts.memory.logs.rules import SIZE, Rules, as_float
from infercts.memory.units import mib

RULES = Rules()
# These are vague enough to be another program's, so they count only for a server already seen.
TROUBLE = Rules()
_BYTES = r"(\d{1,15})"
_MESSAGE = r"[^{\"'`]{0,160}"  # a quoted part may be a user's prompt


@RULES.on("is normal during", r"warning is normal during memory fitting")
def _harmless(process: Process) -> None:
    process.now.described.is_dry |= process.now.in_draft


@RULES.on("alloc", rf"allocating {SIZE} MiB on device (\d{{1,2}}): \w+ failed")
def _cuda_refused(process: Process, size: str, index: str) -> None:
    process.now.refuse(process.now.device_named(index), as_float(size))


@RULES.on("alloc", rf"failed to allocate buffer, size = +{SIZE} MiB|Metal buffer of {_BYTES} bytes")
def _metal_refused(process: Process, size: str | None, in_bytes: str) -> None:
    device = process.now.device_named(usual="MTL0")
    process.now.refuse(device, as_float(size) if size else mib(int(in_bytes)))


@RULES.on("alloc", rf"(gallocr\w{{0,40}})?: failed to allocate (\S+) buffer of size {_BYTES}")
def _buffer_refused(process: Process, by_graph: str | None, name: str, size: str) -> None:
    if name != "output":
        process.now.refuse(name, mib(int(size)))
    if by_graph:
        process.now.refused_was("compute")


@RULES.on("alloc", rf"(?:(Device memory) allocation|failed to allocate buffer) of size {_BYTES}")
def _bytes_refused(process: Process, on_device: str | None, size: str) -> None:
    process.now.refuse("Vulkan0" if on_device else "CPU", mib(int(size)))


@RULES.on("alloc", rf"ggml_(?:aligned_|)[mc]alloc: .{{0,60}}allocate {SIZE} MB")
def _host_refused(process: Process, size: str) -> None:
    process.now.refuse("CPU", as_float(size))


@RULES.on("can't ", rf"can't m?alloc(?:ate)? {_BYTES} Bytes (?:of )?memory (?:on|for) (\S+)")
def _sycl_refused(process: Process, size: str, where: str) -> None:
    device = "CPU" if where == "host" else process.now.device_named(usual="SYCL0")
    if where == "device/GPU":  # from the pool that kernels take their scratch from
        process.now.end_with(Failure("scratch", device, "target", mib(int(size))))
    else:
        process.now.refuse(device, mib(int(size)))


@RULES.on("opencl", rf"opencl\w*: failed to allocate {SIZE} MiB(?: \(err=(-61))?")
def _opencl_refused(process: Process, size: str, is_too_large: str | None) -> None:
    process.now.refuse(process.now.device_named(usual="OpenCL0"), as_float(size))
    if is_too_large and process.now.load.failed:
        process.now.load.failed.cause = "buffer limit"


@RULES.on(
    "Requested ",
    r"Requested (?:buffer size exceeds device [\w ]{1,40} limit|(prealloc)\w+ size is too large)",
)
def _over_vulkans_limit(process: Process, of_scratch: str | None) -> None:
    now = process.now
    if of_scratch or not now.load.failed:
        now.end_with(Failure("scratch", now.device_named(usual="Vulkan0"), "target"))
    if now.load.failed:
        now.load.failed.cause = "buffer limit"


@RULES.on("buffer maximum", rf"size {_BYTES} is larger than buffer maximum of {_BYTES}")
def _over_metals_limit(process: Process, size: str, limit: str) -> None:
    process.now.refuse(process.now.device_named(usual="MTL0"), mib(int(size)))
    if failed := process.now.load.failed:
        failed.cause, failed.limit_mib = "buffer limit", mib(int(limit))


@RULES.on("max working set", r"greater than the recommended max working set size")
def _over_working_set(process: Process) -> None:
    process.now.is_over_working_set = True


@RULES.on(
    "Insufficient Memory|ErrorOutOfMemory|command buffer",
    r"Insufficient Memory|kIO\w+ErrorOutOfMemory|(command buffer \d+ failed with status \d+)",
)
def _metal_failed(process: Process, vague: str | None) -> None:
    now = process.now
    if vague and not now.is_over_working_set:
        now.fail(vague)
    else:
        device = now.device_named(usual="MTL0")
        now.end_with(Failure("process", device, "target", cause="working set"))


@RULES.on("prompt cache state", r"failed to allocate memory for prompt cache state")
def _prompt_cache_refused(process: Process) -> None:
    process.now.serve()
    process.now.end_with(Failure("prompt cache", "CPU", "target"))


@RULES.on(
    "bad_alloc|bad allocation|OUT_OF_HOST_MEMORY|OutOfHostMemory",
    r"std::bad_alloc|: bad allocation|ERROR_OUT_OF_HOST_MEMORY|ErrorOutOfHostMemory",
)
def _heap_refused(process: Process) -> None:
    if not process.now.load.failed:
        process.now.end_with(Failure("process", "CPU", "target"))


@RULES.on(
    "alloc|llama_kv_cache_init()",
    r"failed to allocate (?:buffer for )?(kv|rs|compute|output|DSV4)\b"
    r"|(unable) to allocate (\S+) buffer",
)
def _what_was_refused(process: Process, kind: Any, weights: str | None, name: str | None) -> None:
    if name and not process.now.load.failed:  # the backend did not say how much
        process.now.refuse(name, None)
    process.now.refused_was("model" if weights else "rs" if kind == "DSV4" else kind)
    if kind != "compute":
        process.now.fail(None)


@RULES.on(
    "out of memory|OutOfDeviceMemory|OUT_OF_|ALLOC_FAILED|allocation failed",
    r"(?:(CUDA|ROCm|HIP|MUSA) error: (?:out of memory|.{0,40}(?:ALLOC_|resource allocation )"
    r"(?i:failed))|(?:what\(\)|exception|error: ).{0,200}(OutOfDeviceMemory)"
    r"|ERROR_OUT_OF_(?:DEVICE_MEMORY|RESOURCES)|dpct_malloc: out of memory)",
)
def _scratch_refused(process: Process, runtime: str | None, vulkan: str | None) -> None:
    now = process.now
    usual = "ROCm0" if runtime in ("ROCm", "HIP") else "CUDA0" if runtime else "SYCL0"
    device = now.device_named(usual="Vulkan0" if vulkan else usual)
    if vulkan and now.load.failed and now.load.failed.mib:  # the refusal, thrown further
        now.fail(None)
    else:
        now.end_with(Failure("scratch", device, "target"))


@RULES.on("current device", r"current device: (\d{1,2}),")
def _scratch_device(process: Process, index: str) -> None:
    if (failed := process.now.load.failed) and failed.kind == "scratch":
        failed.buffer = failed.buffer.rstrip("0123456789") + index


@RULES.on(
    "failed to",
    r"(failed to (?:(?:create MTP|create draft|load draft) (?:context|model)"
    r"|(load multimodal model|encode image)))",
)
def _second_part_failed(process: Process, message: str, projector: str | None) -> None:
    process.now.fail(message)
    if projector:
        process.now.refused_was("projector")
    elif process.now.load.failed:
        process.now.load.failed.context = "draft"


@RULES.on(
    "error loading model|failed to|_from_model: ",
    r"(?:error loading model|failed to initialize the context): (.+)"
    r"|_from_model: (.{0,200}(?:requires|does not).*)|failed to (?:create.context|load model)",
)
def _failed(process: Process, *causes: str | None) -> None:
    process.now.fail(next(filter(None, causes), None))


@TROUBLE.on(
    "GGML_ASSERT|fatal error| error: |what()|terminate called|DeviceLost|DEVICE_LOST|access fault",
    r"(GGML_ASSERT.{0,160}|fatal error|(?:CUDA|ROCm|HIP|SYCL|MUSA) error: .{0,160}"
    rf"|what\(\): {_MESSAGE}|terminate called|\w*(?:DeviceLost|DEVICE_LOST)|Memory access fault)",
)
def _crashed(process: Process, message: str) -> None:
    process.now.fail(message.strip())


@TROUBLE.on("cleaning up|second interrupt", r"cleaning up before exit|Received second interrupt")
def _stopping(process: Process) -> None:
    process.now.is_stopping = True


@TROUBLE.on("", r"(?:^|\d )[ID] |level=(?:INFO|DEBUG)|download")
def _chatted(_: Process) -> None:
    """Below a warning, or the next server's look for a newer file."""


@TROUBLE.on(
    " E |rror|ERR|ail|xception|panic|abort",
    rf"(?:^|\d )E ({_MESSAGE})|^{_MESSAGE}?((?:\w+: )?(?:[\w=,|]+ ){{0,12}}"
    rf"(?<![\w/.-])(?i:error|failed|exception|panic|aborting)\b(?![/_-]){_MESSAGE})",
)
def _complained(process: Process, *messages: str | None) -> None:
    """A load prints harmless complaints too, so these count only once it is over."""
    if process.now.is_serving and not process.now.is_stopping:
        process.now.fail(next(filter(None, messages), "an error").strip())
