"""Checks the arguments of `scaled_matmul`, and launches its kernel."""

from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from triton.runtime import driver
from triton.tools.tensor_descriptor import TensorDescriptor

from infercts.kernels import hopper
from infercts.kernels.arguments import ceil_div, require_runnable
from infercts.kernels.device import active_target
from infercts.kernels.matmul.product_kernel import multiply_few_rows, multiply_tiles
from infercts.kernels.matmul.tiles import Card, Tiling, choose_tiling
from infercts.kernels.matmul.validate import check_product, require_card_has
from infercts.protocol.matmul import FORMATS, Quantized

Matrix = Quantized | Tensor

# With so few units, small cases reach the large tiles too.
_INTERPRETER = Card("none", 8, 2**16)
_SCALING = {
    None: "none",
    "fp8-tensor": "end",
    "fp8-row": "end",
    "fp8-group": "group",
    "fp8-block": "block",
    "mxfp8": "mx",
    "mxfp4": "mx",
    "nvfp4": "nv",
}


def scaled_matmul(a: Matrix, w: Matrix, bias: Tensor | None, out: Tensor) -> None:
    """out [M, N] = a [M, K] times w [N, K] transposed, plus bias [N]."""
    check_product(a, w, bias, out)
    require_runnable(out)
    require_card_has("w", _values(w).dtype)
    if not out.numel():
        return
    batch, (m, n) = out.shape[:-2].numel(), out.shape[-2:]
    card, formats = active_card(), (_format(a), _format(w))
    is_dense = _is_dense(a) and _is_dense(w)
    if is_dense and _suits_hopper_blocks(a, w, out, card):
        from infercts.kernels.matmul.hopper_launch import launch_blocks

        launch_blocks(a, w, _bias(bias, out), out, card.units)
        return
    tiling = choose_tiling(m, n, batch, *formats, card)
    _launch(a, w, bias, out, tiling if is_dense else replace(tiling, described=False, prefetch=0))


def active_card() -> Card:
    if (target := active_target()) is None:
        return _INTERPRETER
    return _card(target.arch, driver.active.get_current_device())


@cache
def _card(arch: int | str, device: int) -> Card:
    found = driver.active.utils.get_device_properties(device)
    name = f"sm_{arch}" if isinstance(arch, int) else arch
    return Card(name, found["multiprocessor_count"], found["max_shared_mem"])


def _format(matrix: Matrix) -> str | None:
    return None if isinstance(matrix, Tensor) else matrix.format


def _values(matrix: Matrix) -> Tensor:
    return matrix if isinstance(matrix, Tensor) else matrix.values


def _is_dense(matrix: Matrix) -> bool:
    """Whether it is one matrix with dense, aligned rows, as bulk copies need."""
    values = _values(matrix)
    is_aligned = values.data_ptr() % 16 == values.stride(0) * values.element_size() % 16 == 0
    return values.dim() == 2 and values.stride(1) == 1 and values.stride(0) > 0 and is_aligned


def _suits_hopper_blocks(a: Matrix, w: Matrix, out: Tensor, card: Card) -> bool:
    """Its copies move whole steps of K, and 16 bytes of `out` at a time."""
    if not hopper.runs_gluon():
        return False
    m, n = out.shape[-2:]
    is_whole = a.shape[-1] % 128 == n % 8 == 0 and _is_dense(out) and out.element_size() == 2
    is_small = m <= 8 and n <= 16 * card.units  # the portable kernel then takes one wave
    return (_format(a), _format(w)) == ("fp8-group", "fp8-block") and is_whole and not is_small


def _described(matrix: Matrix, rows: int, tiling: Tiling) -> Any:
    if not tiling.described:
        return None
    per_item = 2 if _values(matrix).dtype == torch.uint8 else 1
    return TensorDescriptor.from_tensor(_values(matrix), [rows, tiling.step // per_item])


def _strides(matrix: Tensor) -> tuple[int, ...]:
    """Of the batch, the rows and the columns."""
    return (0, *matrix.stride())[-3:]


def _operand(matrix: Matrix) -> tuple[Any, ...]:
    values = _values(matrix)
    stored = values, *_strides(values), values.shape[-1]
    if isinstance(matrix, Tensor):
        return *stored, values, 0, 0, 0, None
    down, across = matrix.scales.stride()
    down *= FORMATS[matrix.format].rows is not None
    return *stored, matrix.scales, down, across, matrix.scales.shape[1], matrix.global_scale


def _bias(bias: Tensor | None, out: Tensor) -> tuple[Tensor, int, int]:
    """A flag says whether there is one, so that one build serves both."""
    return (out, 1, 0) if bias is None else (bias, bias.stride(0), 1)


def _launch(a: Matrix, w: Matrix, bias: Tensor | None, out: Tensor, tiling: Tiling) -> None:
    left, right = (w, a) if tiling.swapped else (a, w)
    tiles = ceil_div(left.shape[-2], tiling.rows) * ceil_div(right.shape[-2], tiling.columns)
    (multiply_few_rows if tiling.swapped else multiply_tiles)[(tiles, out.shape[:-2].numel())](
        *_operand(a), *_operand(w),
        _described(left, tiling.rows, tiling), _described(right, tiling.columns, tiling),
        out, *_strides(out), *_bias(bias, out), *out.shape[-2:], a.shape[-1],
        LEFT=_SCALING[_format(left)], RIGHT=_SCALING[_format(right)], SWAPPED=tiling.swapped,
        NATIVE=tiling.native, ROWS=tiling.rows, COLUMNS=tiling.columns, STEP=tiling.step,
        SLICES=tiling.slices, STAGES=tiling.stages, PREFETCH=tiling.prefetch,
        num_warps=tiling.warps, num_stages=tiling.stages, **hopper.launch_options(),
    )  # fmt: skip
