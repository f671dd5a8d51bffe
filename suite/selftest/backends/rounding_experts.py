"""Experts in plain torch that make the roundings of kernels for other cards."""

from dataclasses import dataclass

import torch

from infercts import Scope
from infercts.backends.plain.quantized import dequantize
from reference.quantized import Quantizer

_INSTRUCTION, _PROMOTED, _KEPT_BITS = 32, 128, 13


@dataclass(frozen=True)
class Pipeline:
    quantizer: Quantizer | None = None  # of x and h
    rounds: bool = False  # whether all that may be 16-bit is
    weighs_h: bool = False  # in place of the result
    truncates: bool = False  # whether sums keep 13 bits, as Hopper's fp8 instruction does

    @property
    def supports(self):
        roundings = ["16-bit-weights"] * self.rounds
        if self.quantizer:
            is_fp4 = self.quantizer.format.endswith("fp4")
            roundings.append("fp4-activations" if is_fp4 else "quantized-activations")
        return {"experts": Scope(roundings=tuple(roundings))}

    def experts(self, x, layer, ids, weights, out):
        def rounded(values):
            return values.to(x.dtype).float() if self.rounds else values

        def linear(rows, which, number):
            matrices, bias = [(layer.gate_up, layer.gate_up_bias), (layer.down, layer.down_bias)][
                which
            ]
            is_plain = isinstance(matrices, torch.Tensor)
            matrix = dequantize(matrices[number] if is_plain else matrices.select(number))
            static = None if layer.input_scales is None else layer.input_scales[which]
            if self.quantizer:
                product = self._product(*self._quantized(rows, static), matrix)
            else:
                product = rows @ (matrix.bfloat16().float() if self._narrows(x) else matrix).T
            return rounded(product), 0 if bias is None else bias[number].float()

        total, glu = torch.zeros(x.shape), layer.glu
        for number in ids[ids >= 0].unique().tolist():
            rows, choice = (ids == number).nonzero().T
            weight, limit = rounded(weights[rows, choice, None]), glu.limit or torch.inf
            gate, up = rounded(sum(linear(x[rows].float(), 0, number))).chunk(2, 1)
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
            curve = rounded(gate * rounded(rounded(glu.alpha * gate).sigmoid()))
            h = rounded(curve * rounded(up + glu.beta))
            product, bias = linear(rounded(h * weight) if self.weighs_h else h, 1, number)
            y = product + bias * weight if self.weighs_h else rounded(product + bias) * weight
            total[rows] = rounded(total[rows] + rounded(y))  # as 16-bit atomics add
        out.copy_(total)

    def _narrows(self, x):
        return self.rounds and x.dtype == torch.bfloat16

    def _quantized(self, rows, static):
        """In fp32, as what a matrix unit is given and what multiplies its sums."""
        if self.quantizer.format == "fp8-tensor":
            return (rows / static).clamp(-448, 448).to(torch.float8_e4m3fn).float(), static
        whole = static if self.quantizer.format == "nvfp4" else None
        return self.quantizer.round_trip(rows.double(), whole).float(), 1.0

    def _product(self, rows, factor, matrix):
        if not self.truncates:
            return rows @ matrix.T * factor
        total = torch.zeros(len(rows), len(matrix))
        for block in (rows[:, None].double() * matrix).split(_PROMOTED, 2):
            partial = torch.zeros_like(block[..., :1])
            for products in block.split(_INSTRUCTION, 2):
                terms = torch.cat([partial, products], 2)
                partial = _truncated(terms, terms.abs().amax(2, keepdim=True)).sum(2, keepdim=True)
                partial = _truncated(partial, partial.abs())
            total += partial[..., 0]
        return total * factor


def _truncated(values, largest):
    step = torch.exp2(largest.clamp(min=1e-300).log2().floor() - _KEPT_BITS)
    return (values / step).trunc() * step
