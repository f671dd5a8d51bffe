"""What the adapters of experts share. Each packs a layer into a function that runs it."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import pad

from infercts.protocol import Experts, Quantized
from infercts.protocol.matmul import FORMATS

# From x, ids, weights and out. It writes `out`, or returns a result of its own.
PackedLayer: TypeAlias = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor | None]
CONTIGUOUS_ONLY = ("strided-io", "odd-strides")
EVERY_CHOICE_COUNTS = ("padding", "dropped-choices")


def experts(
    x: Tensor, layer: PackedLayer, ids: Tensor, weights: Tensor, out: Tensor
) -> Tensor | None:
    """An engine calls no kernel for a step with no tokens."""
    return layer(x, ids, weights, out) if len(x) else None


def values_of(matrices: Tensor | Quantized) -> Tensor:
    return matrices if isinstance(matrices, Tensor) else matrices.values


def scales_of(matrices: Tensor | Quantized) -> Tensor | None:
    return None if isinstance(matrices, Tensor) else matrices.scales


def _each_part(
    matrices: Tensor | Quantized, change: Callable[[Tensor], Tensor]
) -> Tensor | Quantized:
    """One-byte floats are changed as bytes, since torch has few operations on them."""

    def changed(part: Tensor) -> Tensor:
        return change(part.view(torch.uint8) if part.itemsize == 1 else part).view(part.dtype)

    if isinstance(matrices, Tensor):
        return change(matrices)
    return replace(matrices, values=changed(matrices.values), scales=changed(matrices.scales))


def rearranged(layer: Experts, change: Callable[[Tensor], Tensor]) -> Experts:
    """`change` takes the halves of gate_up, of its scales and of its bias as [E, 2, rows, ...]."""

    def by_halves(rows: Tensor) -> Tensor:
        return change(torch.unflatten(rows, 1, (2, -1))).flatten(1, 2).contiguous()

    bias = layer.gate_up_bias
    return replace(
        layer,
        gate_up=_each_part(layer.gate_up, by_halves),
        gate_up_bias=None if bias is None else by_halves(bias),
    )


def padded(layer: Experts, hidden_multiple: int, width_multiple: int) -> Experts:
    """With zeros, as an engine pads. Only for formats whose blocks are one row high."""
    _, hidden, width = layer.down.shape
    more_hidden, more_width = -hidden % hidden_multiple, -width % width_multiple
    if not (more_hidden or more_width):
        return layer
    assert isinstance(layer.down, Tensor) or FORMATS[layer.down.format].rows == 1

    def grow(part: Tensor, rows: int, columns: int, of: int) -> Tensor:
        return pad(part, (0, columns * part.shape[-1] // of, 0, rows))

    layer = rearranged(layer, lambda x: pad(x, (0, 0) * (x.dim() - 3) + (0, more_width)))
    return replace(
        layer,
        gate_up=_each_part(layer.gate_up, lambda part: grow(part, 0, more_hidden, hidden)),
        down=_each_part(layer.down, lambda part: grow(part, more_hidden, more_width, width)),
        down_bias=None if layer.down_bias is None else pad(layer.down_bias, (0, more_hidden)),
    )


def on_padded_rows(hidden: int, run: Callable[[Tensor, Tensor, Tensor], Tensor]) -> PackedLayer:
    def layer(x: Tensor, ids: Tensor, weights: Tensor, out: Tensor) -> Tensor:
        wide = x if x.shape[1] == hidden else pad(x, (0, hidden - x.shape[1]))
        return run(wide, ids, weights)[:, : x.shape[1]]

    return layer


def in_fp32(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.float()
