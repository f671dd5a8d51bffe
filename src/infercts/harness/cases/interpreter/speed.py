"""Spares the interpreter work that changes no result, which is most of its time."""

import dataclasses
import inspect
from types import ModuleType
from typing import Any

import numpy as np

_MOST_REMEMBERED = 50_000


def install(interpreter: ModuleType) -> None:
    _drop_idle_work(interpreter)
    _reduce_xor_at_once(interpreter)
    _remember_block_types(interpreter.tl)
    _remember_shapes(interpreter)
    _remember_operands(interpreter)
    _remember_lookups(interpreter)


def _drop_idle_work(interpreter: ModuleType) -> None:
    # Overflow checks are computed for every integer operation, and asserted only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # triton.language is patched again at each call of a device function. Once a launch is enough.
    function, executor = interpreter.InterpretedFunction, interpreter.GridExecutor
    call_function, launch = function.__call__, executor.__call__
    patched: set[Any] = set()

    def call_patching_once(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.fn in patched:
            return self.rewrite()(*args, **kwargs)
        patched.add(self.fn)
        return call_function(self, *args, **kwargs)

    def launch_afresh(self: Any, *args: Any, **kwargs: Any) -> Any:
        patched.clear()
        return launch(self, *args, **kwargs)

    function.__call__, executor.__call__ = call_patching_once, launch_afresh


def _reduce_xor_at_once(interpreter: ModuleType) -> None:
    """tl.sort is made of xor reductions, which would run element by element in Python."""
    apply = interpreter.ReduceOps.apply_impl

    def apply_quickly(self: Any, tensors: Any) -> Any:
        if self.combine_fn != interpreter.tl.standard._xor_combine:
            return apply(self, tensors)
        (tensor,) = tensors
        reduced = np.bitwise_xor.reduce(tensor.handle.data, self.axis, keepdims=self.keep_dims)
        return self.to_tensor(reduced, tensor.dtype)

    interpreter.ReduceOps.apply_impl = apply_quickly


def _remember_block_types(tl: ModuleType) -> None:
    """Each operation builds and checks its result's type anew. Equal shapes become one object."""
    build = tl.block_type.__init__
    types: dict[Any, dict[str, Any]] = {}
    shapes: dict[Any, Any] = {}

    def build_once(self: Any, element_ty: Any, shape: Any) -> None:
        sizes = tuple([getattr(size, "value", size) for size in shape])
        key = type(self), element_ty.name, sizes
        if key not in types:
            build(self, element_ty, shape)
            types[key] = vars(self) | {"shape": shapes.setdefault(sizes, self.shape)}
        self.__dict__.update(types[key])

    tl.block_type.__init__ = build_once


def _remember_shapes(interpreter: ModuleType) -> None:
    tensor, semantic = interpreter.tl.tensor, interpreter.TritonSemantic
    build, broadcast = tensor.__init__, semantic.broadcast_impl_value
    known: dict[int, tuple[Any, dict[str, Any]]] = {}  # holds the shape, so that its id stays taken

    def build_once(self: Any, handle: Any, type: Any) -> None:
        shape = type.shape if type.is_block() else None
        if id(shape) not in known:
            build(self, handle, type)
            known[id(shape)] = shape, {"shape": self.shape, "numel": self.numel}
        self.__dict__.update(known[id(shape)][1], handle=handle, type=type, dtype=type.scalar)

    def broadcast_if_unlike(self: Any, left: Any, right: Any) -> Any:
        return (left, right) if left.shape is right.shape else broadcast(self, left, right)

    tensor.__init__, semantic.broadcast_impl_value = build_once, broadcast_if_unlike


def _remember_operands(interpreter: ModuleType) -> None:
    """How two operands get one type and shape follows from their types, or a literal's value."""
    tensor, semantic = interpreter.tl.tensor, interpreter.TritonSemantic
    match = semantic.binary_op_type_checking_impl
    known: dict[Any, Any] = {}

    def kind(operand: Any) -> Any:
        if type(operand) is tensor:
            return operand.dtype.name, id(operand.shape)
        return (repr(operand),) if type(operand) in (bool, int, float) else None

    def widened(data: Any, like: Any) -> Any:
        view = np.broadcast_to(data, like.handle.data.shape)
        return tensor(interpreter.TensorHandle(view, like.handle.dtype), like.type)

    def recipe(before: Any, after: Any) -> Any:
        """From an operand to what it becomes; None where that takes a conversion."""
        if before is after:
            return lambda operand: operand
        like = widened(after.handle.data.flat[0], after)  # holds one element, however large
        if type(before) is not tensor:
            return lambda _: like
        if before.dtype != after.dtype:
            return None
        return lambda operand: widened(operand.handle.data, like)

    def match_once(self: Any, left: Any, right: Any, *flags: Any, **named: Any) -> Any:
        key = kind(left), kind(right), flags, *named.items()
        first, second = known.get(key, (None, None))
        if first and second:
            return first(left), second(right)
        matched = match(self, left, right, *flags, **named)
        if key not in known and key[0] and key[1] and len(known) < _MOST_REMEMBERED:
            known[key] = recipe(left, matched[0]), recipe(right, matched[1])
        return matched

    semantic.binary_op_type_checking_impl = match_once


def _remember_lookups(interpreter: ModuleType) -> None:
    numpy_type, is_builtin = interpreter._get_np_dtype, interpreter.tl.core.is_builtin
    numpy_types: dict[str, Any] = {}
    builtins: dict[Any, list[str]] = {}

    def numpy_type_once(dtype: Any) -> Any:
        if dtype.name not in numpy_types:
            numpy_types[dtype.name] = numpy_type(dtype)
        return numpy_types[dtype.name]

    def patch_builtins(owner: Any, builder: Any, scope: Any) -> None:
        # Some are hidden while an outer call has them patched, so note them all.
        if owner not in builtins:
            builtins[owner] = [name for name, _ in inspect.getmembers(owner, callable)]
        for name in builtins[owner]:
            if is_builtin(member := getattr(owner, name, None)):
                interpreter._patch_attr(owner, name, member, builder, scope)

    vars(interpreter).update(_get_np_dtype=numpy_type_once, _patch_builtin=patch_builtins)
