"""Routing and experts. On a GPU, bf16 experts go to torch's grouped matmul."""

import torch
from torch import Tensor
from torch.nn.functional import linear, softplus

from infercts.backends.plain.quantized import dequantize
from infercts.protocol import Experts, Glu, Routing
from infercts.protocol.matmul import Quantized

_MOST_GROUPS = 1023  # of torch's grouped matmul


def route(
    logits: Tensor, bias: Tensor | None, ids: Tensor, weights: Tensor, routing: Routing
) -> None:
    z = logits.float()
    if routing.score == "softmax":
        scores = z.softmax(1)
    else:
        scores = z.sigmoid() if routing.score == "sigmoid" else softplus(z).sqrt()
    ranking = scores if bias is None else scores + bias
    if routing.kept_groups < routing.groups:
        by_group = torch.unflatten(ranking, 1, (routing.groups, -1))
        merit = by_group.topk(1 if bias is None else 2).values.sum(2)
        kept = merit.topk(routing.kept_groups).indices
        is_kept = torch.zeros_like(merit, dtype=torch.bool).scatter(1, kept, True)
        ranking = by_group.masked_fill(~is_kept[..., None], -torch.inf).flatten(1)
    chosen = ranking.topk(ids.shape[1]).indices
    shares = scores.gather(1, chosen)
    if routing.renormalize:
        shares = shares / (shares.sum(1, keepdim=True) + 1e-20)
    shares = shares * routing.scale
    if routing.padding is not None:
        chosen = chosen.masked_fill(routing.padding[:, None], -1)
        shares = shares.masked_fill(routing.padding[:, None], 0)
    ids.copy_(chosen)
    weights.copy_(shares)


def experts(x: Tensor, layer: Experts, ids: Tensor, weights: Tensor, out: Tensor) -> None:
    local = ids.long()
    if layer.expert_map is not None:
        local = torch.where(local >= 0, layer.expert_map[local].long(), -1)
    is_grouped = x.is_cuda and len(x) and all(map(_can_be_grouped, (layer.gate_up, layer.down)))
    out.copy_((grouped if is_grouped else one_by_one)(x, layer, local, weights))


def one_by_one(x: Tensor, layer: Experts, local: Tensor, weights: Tensor) -> Tensor:
    total = torch.zeros(x.shape, device=x.device)
    for expert in torch.unique(local[local >= 0]).tolist():
        rows, choice = (local == expert).nonzero().T
        gate_up = _linear(x[rows].float(), layer.gate_up, layer.gate_up_bias, expert)
        y = _linear(_glu(gate_up, layer.glu), layer.down, layer.down_bias, expert)
        total[rows] += weights[rows, choice, None] * y
    return total


def _linear(rows: Tensor, matrices: Tensor | Quantized, bias: Tensor | None, expert: int) -> Tensor:
    matrix = matrices[expert] if isinstance(matrices, Tensor) else matrices.select(expert)
    return linear(rows, dequantize(matrix), None if bias is None else bias[expert].float())


def _glu(gate_up: Tensor, glu: Glu) -> Tensor:
    gate, up = gate_up.chunk(2, 1)
    if glu.limit is not None:
        gate, up = gate.clamp(max=glu.limit), up.clamp(-glu.limit, glu.limit)
    return gate * (glu.alpha * gate).sigmoid() * (up + glu.beta)


def _can_be_grouped(matrices: Tensor | Quantized) -> bool:
    if not isinstance(matrices, Tensor) or not hasattr(torch, "_grouped_mm"):
        return False
    counts = *matrices.stride()[:2], *matrices.shape[1:], matrices.data_ptr() // 2
    is_aligned = matrices.stride(2) == 1 and not any(count % 8 for count in counts)
    return matrices.dtype == torch.bfloat16 and is_aligned and len(matrices) <= _MOST_GROUPS


def grouped(x: Tensor, layer: Experts, local: Tensor, weights: Tensor) -> Tensor:
    """Choices are sorted by expert. Those with none come last, and their rows stay unwritten."""
    count, chosen = layer.down.shape[0], local.shape[1]
    expert, order = local.masked_fill(local < 0, count).flatten().sort()
    numbers = torch.arange(count, device=x.device)
    ends = torch.searchsorted(expert, numbers, right=True, out_int32=True)

    def multiply(rows: Tensor, matrices: Tensor | Quantized, bias: Tensor | None) -> Tensor:
        assert isinstance(matrices, Tensor)
        product = torch._grouped_mm(rows.contiguous(), matrices.mT, ends)
        return product if bias is None else product + bias[expert.clamp(max=count - 1)]

    h = _glu(multiply(x[order // chosen], layer.gate_up, layer.gate_up_bias), layer.glu)
    y = multiply(h, layer.down, layer.down_bias)
    by_choice = torch.unflatten(torch.empty_like(y).index_copy_(0, order, y), 0, local.shape)
    by_choice.masked_fill_(local[..., None] < 0, 0)
    return torch.bmm(weights.to(y.dtype)[:, None], by_choice)[:, 0]
