"""Pages of keys in device memory, as an engine keeps them among other layers' pages."""

from typing import Literal

import pytest
import torch

from infercts import PageLayout
from infercts.protocol import Condition
from reference.indexer_fp8 import preshuffled_values, scale_bytes
from reference.mxfp4 import natural_pages, preshuffled_pages
from suite.common.case import ServingCase
from suite.common.drawing import Draws
from suite.common.paging import pool_layout

_UNIT = 576  # bytes; each page is padded to a multiple, and one more unit belongs to another layer
LAYOUTS = ("natural", "preshuffled")
BLOCKS = (64, 128, 256)  # tokens, for which a cache holds one page
# Only the preshuffled layout is CDNA4's own.
each_layout = pytest.mark.parametrize(
    "layout", ["natural", pytest.param("preshuffled", marks=pytest.mark.cdna4)]
)


class CacheCase(ServingCase, frozen=True, kw_only=True):
    """A case whose keys and queries are in one of the cache's two formats."""

    cache: Literal["mxfp4", "fp8"] | None = None  # None for MXFP4, unless the scope leaves it out

    def cache_in(self, scope):
        return self.cache or ("fp8" if "mxfp4-cache" in scope.without else "mxfp4")

    def fp8_on(self, target):
        """The name of its fp8 type there, or None for MXFP4."""
        return target.fp8 if self.cache == "fp8" else None

    def unavailable_on(self, target):
        return "the target has no fp8 type" if self.cache == "fp8" and not target.fp8 else None


def draw_cache(choose, scope):
    """Draw it last, so that a backend that does not opt in gets the same other choices."""
    return choose([None, None, "fp8"]) if "fp8-cache" in scope.opt_in else None


def layout_of(case, target):
    return PageLayout(case.layout, case.heads, case.fp8_on(target))


def as_values(codes, fp8):
    """Queries' bytes, in the type that a backend is given."""
    return codes.view(getattr(torch, f"float8_{fp8}")) if fp8 else codes


def usual_layout(context, *other_scopes):
    """The backend's own; else the target's, unless a scope leaves that out."""
    if hasattr(context.backend, "pack_indexer_cache"):
        return "own"
    scopes = context.scope, *other_scopes
    allowed = [kind for kind in LAYOUTS if not any(kind in scope.without for scope in scopes)]
    usual = context.target.indexer_layout
    return usual if usual in allowed or not allowed else allowed[0]


def pack_pages(backend, device, values, scales, layout: PageLayout):
    if layout.kind == "own":
        return backend.pack_indexer_cache(values.to(device), scales.to(device), layout).cpu()
    if layout.kind == "preshuffled" and layout.fp8:
        return natural_pages(preshuffled_values(values), scales)
    if layout.kind == "preshuffled":
        return preshuffled_pages(values, scales, layout.heads)
    return natural_pages(values, scales)


def unwritten_entries(stage, seed, pages, entries, case):
    """Values and scales. Without poison they are large keys, which a stray read would select."""
    size, is_fp8 = case.head_size, case.cache == "fp8"
    shapes = [(pages, entries, n) for n in ((size, 4) if is_fp8 else (size // 2, size // 32))]
    if Condition.POISON in stage:
        return [stage.blank(shape, torch.uint8) for shape in shapes]
    draws = Draws(seed)
    if is_fp8:
        finite = draws.bytes(0, 256, *shapes[0]) & 0xF7 | 0x41
        return finite, scale_bytes(draws.uniform(64, 256, pages, entries, 1))
    return draws.bytes(0, 256, *shapes[0]), draws.bytes(133, 136, *shapes[1])


class Pool:
    """Caches [pages, E, bytes] that share a block table: side by side in each block, or apart."""

    def __init__(self, stage, caches, *, far, first_page=0, writable=False, beside=0):
        """`beside` is the size of a page that comes first in each block, and is not the case's."""
        self._stage, self._shapes = stage, [cache.shape for cache in caches]
        is_strided = Condition.STRIDED_CACHE in stage
        # Several contiguous pools of huge size would not fit a worker's part of the card.
        far = far and (is_strided or len(caches) == 1)
        layout, self._columns = pool_layout(stage, caches[0][0], far, first_page), None
        if is_strided:
            self._block_major(caches, layout, writable, beside)
        else:
            self.caches = [
                stage.place(f"cache {n}", cache, layout, writable) for n, cache in enumerate(caches)
            ]
        self.first_page = layout.first_row

    def _block_major(self, caches, layout, writable, beside):
        self._columns, start = [], -(-beside // _UNIT) * _UNIT
        for cache in caches:
            self._columns.append(slice(start, start + cache[0].numel()))
            start += -(-cache[0].numel() // _UNIT) * _UNIT
        self._before = self._stage.blank((len(caches[0]), start + _UNIT), torch.uint8)
        if Condition.POISON not in self._stage:
            self._before.fill_(0x85)  # a stray store of 0 must show
        for columns, cache in zip(self._columns, caches, strict=True):
            self._before[:, columns] = cache.flatten(1)
        self.caches = self._views(self._stage.place("pool", self._before, layout, writable))

    def _views(self, pool):
        pairs = zip(self._columns, self._shapes, strict=True)
        return [pool[:, columns].unflatten(1, shape[1:]) for columns, shape in pairs]

    def read(self):
        """The caches as they are now, and how many of the pool's other bytes have changed."""
        if self._columns is None:
            return [self._stage.read(f"cache {n}") for n in range(len(self.caches))], 0
        pool = self._stage.read("pool")
        changed = pool != self._before
        for columns in self._columns:
            changed[:, columns] = False
        return self._views(pool), int(changed.sum())
