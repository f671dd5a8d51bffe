"""Follows a check from the backend's outputs to its verdict, and writes that as lines of torch.

So a family's own checks are reproduced too, with the oracle's numbers as saved tensors.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode, resolve_name

from infercts.harness.cases import checks
from infercts.harness.cases.reproducers.program import (
    NotSaved,
    Program,
    as_arguments,
    as_code,
    tensors_in,
)

_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__ior__", "__iand__", "__ixor__"}


@dataclass(eq=False)
class _Node:
    """A torch function's call, one of whose arguments comes from the backend."""

    function: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    sources: "dict[int, _Source]"  # of those arguments, by id
    variable: str | None = None

    @property
    def method(self) -> str:
        return self.function.removesuffix(".__get__").rpartition(".")[2]

    @property
    def is_in_place(self) -> bool:
        return self.method in _IN_PLACE or (self.method[-1] == "_" and self.method[0] != "_")


_Source = tuple[_Node | str, str]  # a call or an expression, and an index into its result


class Trace(TorchFunctionMode):
    def __init__(self, program: Program, code_of_output: Callable[[Tensor], str | None]) -> None:
        self._program, self._code_of_output = program, code_of_output
        self._sources: dict[int, tuple[Tensor, _Source]] = {}
        self._decisions: list[tuple[_Node, Any]] = []
        self._is_paused = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def comes_from(self, tensor: Tensor, code: str) -> None:
        self._sources[id(tensor)] = tensor, (code, "")

    def _source(self, tensor: Tensor) -> _Source | None:
        if id(tensor) not in self._sources and (code := self._code_of_output(tensor)):
            self.comes_from(tensor, code)
        return self._sources[id(tensor)][1] if id(tensor) in self._sources else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = [] if self._is_paused else tensors_in([args, kwargs])
        if not (sources := {id(it): found for it in given if (found := self._source(it))}):
            return func(*args, **kwargs)
        node = _Node(resolve_name(func) or f"torch.Tensor.{func.__name__}", args, kwargs, sources)
        if node.is_in_place and id(args[0]) not in sources:
            node.arguments = args[0].clone(), *args[1:]
        result = func(*args, **kwargs)
        made = args[0] if node.is_in_place else result
        for number, part in enumerate(made if isinstance(made, list | tuple) else [made]):
            if isinstance(part, Tensor):
                self._sources[id(part)] = part, (node, "" if part is made else f"[{number}]")
        is_decision = node.method in ("__bool__", "equal", "__int__", "item")
        if is_decision and inspect.stack(0)[1].filename != checks.__file__:
            self._decisions.append((node, result))
        return result

    def code(self, tensor: Tensor, name: str) -> str:
        """Adds the lines that compute it, or saves it under `name` if it is the oracle's."""
        source = self._source(tensor)
        return self._written(source) if source else self._program.saved(name, tensor)

    def deciding_assertion(self) -> str:
        """For a check that raised by itself: it found something true, counted it, or found none."""

        def rank(decision: tuple[_Node, Any]) -> int:
            node, value = decision
            if node.method in ("__bool__", "equal"):
                return 3 if value == (node.method == "__bool__") else 1
            origin = node.sources[id(node.arguments[0])][0]
            is_count = isinstance(origin, _Node) and origin.method in ("sum", "count_nonzero")
            return 2 * bool(value and is_count)

        if not (best := max(reversed(self._decisions), key=rank, default=None)) or not rank(best):
            raise NotSaved("the check that failed does not compare tensors")
        node, value = best
        tested = self._call(node).removesuffix(f".{node.method}()")
        return f"assert {'not ' * bool(value)}{tested}"

    def _written(self, source: _Source) -> str:
        node, index = source
        if isinstance(node, str):
            return node
        if not node.variable:
            call = self._call(node)
            node.variable = self._program.variable("x")
            if node.is_in_place:
                target = f"{self._argument(node, node.arguments[0])}.clone()"
                self._program.lines += [f"{node.variable} = {target}", call.format(node.variable)]
            else:
                self._program.lines.append(f"{node.variable} = {call}")
        return node.variable + index

    def _argument(self, node: _Node, value: Any) -> str:
        def other(it: Any) -> str:
            if not isinstance(it, Tensor):
                raise NotSaved(f"its check uses a {type(it).__name__}")
            source = node.sources.get(id(it))
            return self._written(source) if source else self._program.saved("reference", it)

        return as_code(value, other)

    def _call(self, node: _Node) -> str:
        """In one that works in place, {} stands for its target."""

        def code(value: Any) -> str:
            return self._argument(node, value)

        if not node.function.startswith("torch.Tensor."):
            return f"{node.function}({as_arguments(node.arguments, node.keywords, code)})"
        owner = "{}" if node.is_in_place else code(node.arguments[0])
        if node.function.endswith(".__get__"):
            return f"{owner}.{node.method}"
        rest = as_arguments(node.arguments[1:], node.keywords, code)
        return (
            f"{owner}[{rest}]" if node.method == "__getitem__" else f"{owner}.{node.method}({rest})"
        )
