"""The cases of the two cache stores."""

import math
from typing import Literal

import torch

from infercts.protocol import Needs
from infercts.protocol.latent import PACKINGS
from suite.common.axes import PAGED, listed, setting, values
from suite.common.drawing import Draws, inside
from suite.tokenwise import inputs
from suite.tokenwise.case import DTYPE, SERVING, TOKENS, TokenCase, cost
from suite.tokenwise.record import record
from suite.tokenwise.step import Problem
from suite.tokenwise.store_step import KvStep, LatentStep


class _Case(TokenCase, frozen=True, kw_only=True):
    page_size: int | None = None
    fp8: bool = False
    descales: tuple[float, float] = (0.0137, 0.71)  # of K and V
    prefill: bool = False  # whether tokens follow one another through their pages
    dropped: bool = False  # whether rows with negative slots lie between the real ones
    first_page: int = 0
    every_value: bool = False  # whether the inputs take each finite value of their type

    @property
    def shape(self):
        """Of the pool, roughly."""
        return self.tokens + 16 * self.page_size, *self.row

    def unavailable_on(self, target):
        return f"{target.arch} has no fp8" if self.fp8 and target.fp8 is None else None

    def with_page_size(self, context, *usual):
        page_size = self.page_size or inside(usual, context.scope.page_sizes)[0]
        return TokenCase.settled(self, context).but(page_size=page_size)


class KvCase(_Case, frozen=True, kw_only=True):
    heads: int = 2
    head_size: int | tuple[int, int] | None = None  # one, or (K, V)
    pool: Literal["fused", "interleaved", "separate-caches"] = "fused"

    @property
    def sizes(self):
        return self.head_size if isinstance(self.head_size, tuple) else (self.head_size,) * 2

    @property
    def row(self):
        return self.heads, max(self.sizes)

    def settled(self, context):
        size = self.head_size or inside((128, 64), context.scope.head_sizes)[0]
        return self.with_page_size(context, 16, 64).but(head_size=size)

    @property
    def needs(self):
        uses = {"fp8-cache": self.fp8, "diffkv": len({*self.sizes}) > 1, "padding": self.dropped}
        uses["separate-caches"] = self.pool == "separate-caches"
        sizes = {"tokens": self.tokens, "heads": self.heads}
        return Needs(self.features(uses), self.dtype, self.head_size, self.page_size, sizes=sizes)


class LatentCase(_Case, frozen=True, kw_only=True):
    format: Literal["plain", "v32", "v4"] | None = None
    width: int = 576  # of a plain key. A packed format has its own, and takes only bf16.

    @property
    def row(self):
        return (self.width,)

    def settled(self, context):
        format = self.format or ("plain" if self.fp8 else None)
        format = format or inside(("plain", *PACKINGS), context.scope.formats)[0]
        case = self.with_page_size(context, 64, 16).but(format=format)
        if format == "plain":
            return case
        return case.but(width=PACKINGS[format].key_size, dtype="bfloat16", fp8=False)

    @property
    def needs(self):
        features = self.features({"fp8-cache": self.fp8, "padding": self.dropped})
        sizes = {"tokens": self.tokens, "width": self.width}
        return Needs(features, self.dtype, None, self.page_size, [self.format], sizes)


def _rows(case, draws, descale, *row):
    """Over the descale, they reach from below fp8's least value to beyond its largest."""
    dtype, shape = getattr(torch, case.dtype), (case.distinct, *row)
    if case.every_value:
        return inputs.every_value(draws, dtype, torch.finfo(dtype).max, *shape)
    return (draws.normal(*shape) * inputs.sizes(draws, -10, 9, *shape) * descale).to(dtype)


def _packed_rows(case, draws):
    """Each group has its own size. Some are zeros, and some end at a scale's edge or just past."""
    size = PACKINGS[case.format].group
    shape = case.distinct, math.ceil(case.width / size)
    x = (100 * draws.normal(*shape, size) * inputs.sizes(draws, -12, 0, *shape, size)).clamp(
        -440, 440
    )
    x[..., -1] = inputs.picked(draws, (448, -448, 450, -450, 446, 256, 1, 1, 1, 1), *shape)
    x = x.gather(2, (torch.arange(size) + draws.bytes(0, size, *shape, 1)) % size)
    x *= inputs.sizes(draws, -26, 14, *shape, 1) * (draws.bytes(0, 12, *shape, 1) > 0)
    return x.flatten(1)[:, : case.width].bfloat16()


def _descales(case, *names):
    pairs = zip(names, case.descales, strict=False)
    return {name: torch.tensor([value]) if case.fp8 else None for name, value in pairs}


def _scalar(x):
    return None if x is None else x[0]


def kv_problem(case, seed, context):
    draws = Draws(seed)
    k, v = (_rows(case, draws, case.descales[n], case.heads, case.sizes[n]) for n in range(2))

    def call(backend, at):
        descales = _scalar(at.k_descale), _scalar(at.v_descale)
        backend.kv_store(at.k, at.v, at.k_cache, at.v_cache, at.slot_mapping, *descales)

    constants = _descales(case, "k_descale", "v_descale")
    return Problem(case=case, seed=seed, rows={"k": k, "v": v}, constants=constants, call=call)


def latent_problem(case, seed, context):
    draws, is_plain = Draws(seed), case.format == "plain"
    x = _rows(case, draws, case.descales[0], case.width) if is_plain else _packed_rows(case, draws)

    def call(backend, at):
        backend.latent_store(at.x, at.cache, case.format, at.slot_mapping, _scalar(at.descale))

    constants = _descales(case, "descale")
    return Problem(case=case, seed=seed, rows={"x": x}, constants=constants, call=call)


def _of(model):
    return {"dtype": model.dtype, "page_size": model.page_size, "fp8": model.fp8_cache}


def _kv_of(model):
    cached = ((it.heads[1], it.head_size) for it in model.attention if not it.expanded)
    for heads, (k, v) in dict.fromkeys(cached):
        size = k if k == v else (k, v)
        yield f"{heads}x{k}x{v}", KvCase(heads=heads, head_size=size, **_of(model))


def _latent_of(model):
    for format, width in dict.fromkeys((x, it.key_size) for it in model.latent for x in it.formats):
        yield f"{format}-{width}", LatentCase(format=format, width=width, **_of(model))


_STEP = values("prefill", decode=False, prefill=True)
_FP8 = {
    "fp8-cache": {"fp8": True},
    "power-of-two": {"fp8": True, "descales": (2.0**-5, 4.0)},
    "unscaled": {"fp8": True, "descales": (1.0, 1.0)},
}
_SERVING = SERVING | {
    "strides": PAGED["strides"] | {"fused": SERVING["strides"]["fused"]},
    "padding": SERVING["padding"] | {"dropped-rows": setting(dropped=True)},
    "page order": PAGED["page order"],
}
_LLAMA = KvCase(tokens=8192, heads=8, head_size=128, prefill=True)
KV_STORE = record(
    "kv_store",
    kv_problem,
    step=KvStep,
    typical=KvCase(),
    ragged=lambda case: case.but(heads=3, head_size=80),
    axes={
        "step": _STEP,
        "tokens": TOKENS,
        "heads": values("heads", 1, 3, 8, 20),
        "head size": listed("head_sizes", "head_size", 64, 80, 128, 256, diffkv=(192, 128)),
        "page size": listed("page_sizes", "page_size", 1, 16, 48, 64),
        "cache": {"16-bit": setting()} | {name: setting(**it) for name, it in _FP8.items()},
        "pool": values("pool", "interleaved", "fused", "separate-caches"),
        "dtype": DTYPE,
    },
    serving=_SERVING,
    main=("step", "cache", "dtype", "padding"),
    rows=44,
    cost=lambda case: 3 * cost(case.but(tokens=case.tokens + 8 * case.page_size)),
    drawn={"heads": values("heads", 1, 2, 3, 5)},
    compiled={"16-bit": _LLAMA, "fp8 cache": _LLAMA.but(fp8=True)},
    timed={
        "kv_store-8192x8x128": (_LLAMA, 8 * 256 * 4, {"sm90": 0.8}),
        "kv_store-8192x8x128-fp8": (_LLAMA.but(fp8=True), 8 * 256 * 3, {"sm90": 0.8}),
    },
    shapes_of=_kv_of,
    unit_tests=[KvCase(), KvCase(fp8=True, descales=(1.0, 1.0))],
)
LATENT_STORE = record(
    "latent_store",
    latent_problem,
    step=LatentStep,
    typical=LatentCase(),
    axes={
        "step": _STEP,
        "tokens": TOKENS,
        "page size": listed("page_sizes", "page_size", 1, 16, 37, 64),
        "format": {name: setting(format=name) for name in ("plain", *PACKINGS)}
        | {name: setting(format="plain", **_FP8[name]) for name in ("fp8-cache", "power-of-two")},
        "width": values("width", 576, 512),
        "dtype": DTYPE,
    },
    serving=_SERVING | {"strides": PAGED["strides"]},
    main=("step", "format", "padding"),
    rows=32,
    drawn={},
    compiled={name: LatentCase(format=name) for name in (*PACKINGS, "plain")},
    timed={
        "latent_store-8192-v32": (
            LatentCase(tokens=8192, format="v32", prefill=True),
            1808,
            {"sm90": 0.7},
        )
    },
    shapes_of=_latent_of,
    unit_tests=[LatentCase(format=name) for name in ("plain", *PACKINGS)],
)
