"""Prints estimates, as tables and as JSON."""

import json
import re
import shlex
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from infercts.memory.estimate import Estimate
from infercts.memory.units import MIB, mib

KIND_NAMES = {
    "model": "weights",
    "kv": "KV cache",
    "rs": "recurrent state",
    "output": "output",
    "compute": "compute",
    "projector": "projector",
    "moe_cache": "expert cache",
    "scratch": "scratch",
}


def say(*lines: str, file: Any = None) -> None:
    """Names from a header or a log cannot send the terminal control codes."""
    for line in lines:
        plain = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", line)
        encoding = (file or sys.stdout).encoding
        print(plain.encode(encoding, "replace").decode(encoding), file=file)


def warn(warnings: Iterable[str]) -> None:
    say(*(f"WARNING: {warning}" for warning in warnings), file=sys.stderr)


def print_json(value: Any) -> None:
    print(json.dumps(msgspec.to_builtins(value), indent=1))  # in ASCII, for any terminal


def command(model_file: str, flags: Sequence[str]) -> str:
    return shlex.join(["llama-server", "-m", model_file, *flags])


def table(rows: Sequence[Sequence[str]], text_columns: int) -> list[str]:
    """The columns after the first `text_columns` hold figures."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if column < text_columns else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]


def in_mib(size: float) -> str:
    return f"{size / MIB:,.0f} MiB"


def as_json(estimate: Estimate) -> dict[str, Any]:
    return {
        "buffers": [
            {"kind": a.kind, "buffer": a.buffer, "mib": mib(a.size), "context": a.context}
            for a in estimate.allocations
        ],
        "overhead_mib": mib(estimate.overhead),
        "device_mib": {device: mib(estimate.price_on(device)) for device in estimate.runtime},
        "host_mib": mib(estimate.host_price),
        "prompt_cache_mib": mib(estimate.growth.prompt_cache),
        "checkpoints_mib": mib(estimate.growth.checkpoints),
        "host_peak_mib": mib(estimate.host_peak),
    }


def device_sum(estimate: Estimate, device: str) -> str:
    sizes = Counter[str]()
    for allocation in estimate.allocations:
        if allocation.buffer == device:
            sizes[KIND_NAMES[allocation.kind]] += allocation.size
    sizes["runtime"], sizes["margin"] = estimate.runtime[device], estimate.margin[device]
    parts = " + ".join(f"{size / MIB:,.0f} {name}" for name, size in sizes.items())
    return f"{device}: {in_mib(estimate.price_on(device))} = {parts}"


def totals(estimate: Estimate) -> list[str]:
    lines = [device_sum(estimate, device) for device in estimate.runtime]
    host, growth = f"Host: {in_mib(estimate.host_price)} resident", estimate.growth
    if not growth.total:
        return [*lines, host]
    parts = [f"{growth.prompt_cache / MIB:,.0f} of prompt cache"] * bool(growth.prompt_cache)
    if growth.checkpoints:
        count = f"{growth.slots * growth.per_slot} of {growth.checkpoint / MIB:.1f}"
        parts.append(f"{growth.checkpoints / MIB:,.0f} of checkpoints ({count})")
    peak = f"up to {in_mib(estimate.host_peak)} in use, with {' and '.join(parts)}"
    return [*lines, f"{host}, and {peak}"]
