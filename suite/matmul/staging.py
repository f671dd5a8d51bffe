"""Puts matrices on a stage: in the protocol's layout, and in the one that a backend packs."""

from contextlib import nullcontext
from dataclasses import is_dataclass, replace

import torch
from torch.overrides import TorchFunctionMode

from infercts import Quantized
from infercts.harness.cases.checks import Mismatch
from infercts.harness.cases.memory import Layout, nan_byte
from infercts.protocol import Condition
from suite.matmul.matrices import gathered

_MOST_GUARDED_BYTES = 2**26  # the host keeps an image of each guarded tensor


class DirtyAllocations(TorchFunctionMode):
    """A CPU's fresh memory is mostly zero, which would hide padding that is never written."""

    _UNWRITTEN = torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty

    def __init__(self, byte):
        super().__init__()
        self._byte = byte

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func in self._UNWRITTEN and result.untyped_storage().nbytes() <= _MOST_GUARDED_BYTES:
            result.untyped_storage().fill_(self._byte)
        return result


def dirtying(stage, only_on_cpu=False):
    is_on = Condition.DIRTY_SCRATCH in stage and not (only_on_cpu and stage.device.type != "cpu")
    return DirtyAllocations(stage.dirt) if is_on else nullcontext()


def place_rows(stage, name, rows, index, *, far=False, unwritten=None, guarded=True):
    """rows[index]. The row `unwritten` holds NaN."""
    shape = *index.shape, rows.shape[1]
    if not guarded or index.numel() * rows[0].nbytes > _MOST_GUARDED_BYTES:
        room = stage.unguarded(shape, rows.dtype)
        return gathered(rows.to(stage.device), index.to(stage.device), room)
    matrix = gathered(rows, index)
    if unwritten is not None:
        matrix.view(torch.uint8)[..., unwritten, :] = nan_byte(rows.dtype)
    return stage.input(name, matrix, far=far)


def place_matrix(stage, name, rows, order, rule, *, far=False, unwritten=None, guarded=True):
    """A 16-bit tensor or a Quantized, from distinct rows and their `order`."""
    values = place_rows(
        stage, name, rows.values, order[0], far=far, unwritten=unwritten, guarded=guarded
    )
    if rows.format is None:
        return values
    own = unwritten if len(order[1]) == len(order[0]) else None
    scales = place_rows(
        stage, f"{name}.scales", rows.scales, order[1], unwritten=own, guarded=guarded
    )
    whole = rows.global_scale
    if whole is not None:
        whole = stage.input(f"{name}.global_scale", whole[None])[0]
    return Quantized(values, scales, rows.format, whole, rule)


def packed(stage, name, matrix, context, hook, guarded=True):
    """As the backend's hook leaves it. New tensors move to the stage, with their strides."""
    if not isinstance(matrix, Quantized):
        return matrix
    with dirtying(stage):
        result = context.hook(hook, matrix)
    if result is None:
        return matrix
    if not is_dataclass(result):
        raise Mismatch(f"{hook} returned a {type(result).__name__}, not a Quantized")
    staged = {x.untyped_storage().data_ptr() for x in vars(matrix).values() if torch.is_tensor(x)}
    moved = {}
    for field, tensor in vars(result).items():
        storage = tensor.untyped_storage() if torch.is_tensor(tensor) else None
        if storage is None or storage.data_ptr() in staged:
            continue
        if guarded and 0 < storage.nbytes() <= _MOST_GUARDED_BYTES:
            whole = tensor.new_empty(0, dtype=torch.uint8).set_(storage).cpu()
            room = stage.place(f"packed {name}.{field}", whole[None], Layout()).view(tensor.dtype)
            moved[field] = room.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return replace(result, **moved)
