"""Watches an attempt at a case, and writes down its memory, its calls and the check that failed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from infercts.harness.cases.checks import Mismatch
from infercts.harness.cases.memory import Buffer
from infercts.harness.cases.reproducers.program import (
    NotSaved,
    Program,
    as_arguments,
    as_code,
    fields_of,
    tensors_in,
)
from infercts.harness.cases.reproducers.script import bits
from infercts.harness.cases.reproducers.tracing import Trace
from infercts.harness.cases.stage import Stage
from infercts.harness.cases.steps import Step, Steps
from infercts.protocol import Condition


@dataclass
class _Memory:
    name: str
    variable: str
    tensor: Tensor
    read: Callable[[], Tensor]
    known: Tensor  # what the script's copy holds by now


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _layout(tensor: Tensor) -> str:
    return (
        f"{tensor.dtype}, {list(tensor.shape)}, {list(tensor.stride())}, {tensor.storage_offset()}"
    )


class Recording:
    """`before_call` gets the program whenever the backend is about to be called."""

    def __init__(self, steps: Steps, before_call: Callable[[Program], object]) -> None:
        self._steps, self._before_call = steps, before_call

    def steps(self, stage: Stage) -> Iterator[Step]:
        """Each stage begins a new program."""
        self.program, self._stage = Program(), stage
        self._memories: dict[int, _Memory] = {}  # by address
        self._trace: Trace | None = None
        self._workspaces: str | None = None
        vars(stage).update(read=self._read, verify=self._verify)
        for step in self._steps(stage):
            yield _Watched(step, partial(self._check, step))  # type: ignore[misc]

    def call(self, name: str, launch: Callable[[], Any], arguments: Any, keywords: Any) -> Any:
        if not any(map(self._buffer_of, tensors_in([arguments, keywords]))):
            return launch()  # such as packing a cache, whose result is then an input
        self._catch_up()
        lines = self.program.lines
        lines.append(f"backend.{name}({as_arguments(arguments, keywords, self._code)})")
        self._before_call(self.program)
        returned = launch()
        if not isinstance(returned, int | float | str | None):
            variable = self.program.variable("plan" if name.startswith("plan") else "returned")
            lines[-1] = f"{variable} = {lines[-1]}"
            self._name_parts(variable, returned)
        for memory in self._memories.values():
            memory.known = memory.read()
        return returned

    def _name_parts(self, code: str, value: Any) -> None:
        self.program.call_it(code, value)
        parts = {f".{name}": part for name, part in (fields_of(value) or {}).items()}
        if isinstance(value, list | tuple):
            parts = {f"[{number}]": part for number, part in enumerate(value)}
        for suffix, part in parts.items():
            if isinstance(part, Tensor) and not self._buffer_of(part):
                self.program.call_it(code + suffix, part)

    def _catch_up(self) -> None:
        """With what the suite has written since the last call."""
        for memory in self._memories.values():
            if not torch.equal(bits(now := memory.read()), bits(memory.known)):
                values = self.program.saved(memory.name, now)
                self.program.lines.append(f"{memory.variable}.write({values})")
                memory.known = now

    def _buffer_of(self, tensor: Tensor) -> tuple[str, Buffer] | None:
        buffers = self._stage.buffers.items()
        return next((it for it in buffers if _address(it[1].tensor) == _address(tensor)), None)

    def _memory_of(self, tensor: Tensor) -> _Memory:
        if memory := self._memories.get(_address(tensor)):
            return memory
        size = tensor.untyped_storage().nbytes()
        if found := self._buffer_of(tensor):
            name, buffer = found
            whole, read, fill = buffer.tensor, buffer.read, buffer.fill
            first = buffer.rows.untyped_storage().data_ptr() + buffer.rows.storage_offset()
            rows = *buffer.rows.shape, buffer.rows.stride(0), first - _address(whole)
        else:
            whole = tensor.as_strided([size // tensor.element_size()], [1], 0)
            name, fill, rows = "buffer", 0, (1, size, size, 0)
            read = partial(whole.to, "cpu", copy=True)
        memory = _Memory(name, self.program.variable(name), whole, read, read())
        self._memories[_address(tensor)] = memory
        where = "device" if tensor.device.type == self._stage.device.type else "'cpu'"
        values = self.program.saved(name, memory.known)
        self.program.lines += [
            f"{memory.variable} = Memory({name!r}, {where}, {size}, {fill:#x}, {rows})",
            f"{memory.variable}.holding({values}, {_layout(whole)})",
        ]
        return memory

    def _code(self, value: Any) -> str:
        return self.program.name_of(value) or as_code(value, self._other)

    def _other(self, value: Any) -> str:
        program, kind = self.program, type(value)
        if name := program.name_of(value):
            return name
        if isinstance(value, Tensor):
            memory = self._memory_of(value)
            is_whole = _layout(value) == _layout(memory.tensor)
            return memory.variable + (".tensor" if is_whole else f".view({_layout(value)})")
        if (fields := fields_of(value)) is not None:
            listed = "".join(f"\n    {name}={self._code(it)}," for name, it in fields.items())
            code = f"record(\n    '{kind.__module__}.{kind.__name__}',{listed}\n)"
            variable = program.variable(kind.__name__.lower(), value)
        elif getattr(value, "__qualname__", "").startswith(Stage.workspace.__qualname__):
            if not self._workspaces:
                self._workspaces = program.variable("workspaces")
                program.lines.append(f"{self._workspaces} = Workspaces(device, {self._stage.dirt})")
            code, variable = f"{self._workspaces}.new_round()", program.variable("allocate", value)
        else:
            raise NotSaved(f"the backend is given a {kind.__name__}, which cannot be saved")
        program.lines.append(f"{variable} = {code}")
        return variable

    def _read(self, name: str) -> Tensor:
        buffer = self._stage.buffers[name]
        if not (trace := self._trace):
            return buffer.read()
        with trace.paused():
            values = buffer.read()
            trace.comes_from(values, f"{self._memory_of(buffer.tensor).variable}.read()")
        return values

    def _verify(self) -> None:
        stage = self._stage
        try:
            Stage.verify(stage)
        except Mismatch:
            for name, buffer in stage.buffers.items():
                variable = self._memory_of(buffer.tensor).variable
                if Condition.GUARDS in stage:
                    self.program.lines.append(f"{variable}.assert_guards()")
                if Condition.CONST_INPUTS in stage and name not in stage.writable:
                    self.program.lines.append(f"{variable}.assert_unchanged()")
            if self._workspaces and Condition.GUARDS in stage:
                self.program.lines.append(f"{self._workspaces}.assert_guards()")
            raise

    def _code_of_output(self, tensor: Tensor) -> str | None:
        is_known = self.program.name_of(tensor) or _address(tensor) in self._memories
        return self._code(tensor) if is_known else None

    def _check(self, step: Step, returned: Any) -> float | None:
        self._catch_up()
        trace = self._trace = Trace(self.program, self._code_of_output)
        try:
            with trace:
                return step.check(returned)
        except Mismatch as mismatch:
            if it := mismatch.compared:
                got = trace.code(it.got, "got")
                parts = [trace.code(it.want, "expected")]
                parts += [] if it.bound is None else [trace.code(it.bound, "bound")]
                line = f"assert_right({it.name!r}, {got}, {', '.join(parts)})"
            else:
                line = f"{trace.deciding_assertion()}, {str(mismatch)!r}"
            self.program.lines.append(line)
            raise
        finally:
            self._trace = None


class _Watched:
    """A step, but for its check."""

    def __init__(self, step: Step, check: Callable[[Any], float | None]) -> None:
        self._step, self.check = step, check

    def __getattr__(self, name: str) -> Any:
        return getattr(self._step, name)
