"""Logs in llama.cpp's format, written here. Their sizes are the estimator's own."""

from infercts.memory.logs.reader import read_loads
from infercts.memory.units import MIB
from suite.memory.models import price

_LABELS = {"model": "model", "kv": "KV", "rs": "RS", "output": "output", "compute": "compute"}
SERVING = "main: model loaded\nsrv  update_slots: all slots are idle\n"


def load_lines(model="qwen3-8b", flags="-c 8192", free=24000, until=None):
    """Up to the first buffer of the kind `until`, or else to the last."""
    found = price(model, flags)
    lines = [
        f"$ llama-server -m {model}.gguf {flags}",
        f"srv load_model: loading model '{model}.gguf'",
    ]
    lines += [
        f"llama_model_load: using device {d} (A GPU) - {free} MiB free" for d in found.runtime
    ]
    for buffer in found.allocations:
        if buffer.kind == until:
            break
        if buffer.kind == "output":
            lines.append("llama_context: n_batch = 2048")
        size = f"{buffer.size / MIB:.2f} MiB"
        lines.append(f"load: {buffer.buffer} {_LABELS[buffer.kind]} buffer size = {size}")
    return "".join(f"{line}\n" for line in lines)


def prefixed(prefix, text):
    return "".join(f"{prefix}{line}\n" for line in text.splitlines())


def written(folder, text):
    (path := folder / "server.log").write_text(text, encoding="utf-8")
    return path


def loads_of(folder, text):
    return read_loads(written(folder, text))[1]
