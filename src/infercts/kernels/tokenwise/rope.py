"""Checks the arguments of RoPE, and launches it."""

import torch
from torch import Tensor

from infercts.kernels import hopper
from infercts.kernels.arguments import (
    HALF_TYPES,
    Operands,
    require,
    require_count,
    require_runnable,
)
from infercts.kernels.tokenwise.launching import programs, strided
from infercts.kernels.tokenwise.rope_kernel import rotate
from infercts.protocol.tokenwise import Rotation

_TILE = {"ROWS": 32, "COLUMNS": 32}


def rope(
    q: Tensor, k: Tensor | None, positions: Tensor, cos_sin: Tensor, rotation: Rotation
) -> None:
    """Turn q and k [T, heads, D] in place, by the rows of cos_sin that `positions` name."""
    operands = Operands()
    operands.check("q", q, "tokens, query heads, head size", HALF_TYPES)
    if k is not None:
        operands.check("k", k, "tokens, KV heads, head size", (q.dtype,))
        require(not k.numel() or k.data_ptr() != q.data_ptr(), "k cannot be q: it would turn twice")
    operands.check("positions", positions, "tokens", (torch.int64,))
    operands.check("cos_sin", cos_sin, "table rows, columns", (q.dtype, torch.float32))
    require_count("the rotation's offset", rotation.offset)
    (tokens, q_heads, size), columns = q.shape, cos_sin.shape[1]
    require(columns % 2 == 0, f"cos_sin has {columns} columns, but needs a sine for each cosine")
    require(
        rotation.offset + columns <= size,
        f"the columns that turn end at {rotation.offset + columns}, but a head has {size}",
    )
    require_runnable(q)
    k = q[:, :0] if k is None else k
    q_programs, k_programs = (programs(tokens, x.shape[1], columns // 2, _TILE) for x in (q, k))
    if q_programs + k_programs:
        q, k = q[..., rotation.offset :], (k if k_programs else q)[..., rotation.offset :]
        rotate[(q_programs + k_programs,)](
            *strided(q), q_heads, *strided(k), k.shape[1], q_programs,
            positions, *positions.stride(), *strided(cos_sin), tokens, columns // 2,
            -1.0 if rotation.inverse else 1.0,
            INTERLEAVED=bool(rotation.interleaved), **_TILE, **hopper.launch_options(),
        )  # fmt: skip
