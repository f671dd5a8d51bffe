"""Puts K and V pages into device memory, in the layouts that engines use."""

import math
from dataclasses import replace

import torch

from infercts.protocol import Condition
from suite.common.paging import pool_layout

_HEADS_FIRST = (2, 1, 3)  # [pages, Hkv, page size, D] in memory
_COLUMNS_FIRST = (2, 3, 1)  # [pages, Hkv, D, page size]


def place_caches(stage, case, k, v, pack=None):
    """From host tensors [pages, page size, Hkv, D]: the two caches, and their first page.

    `pack` is a backend's own layout, inside whose pages nothing is rearranged.
    """
    if pack:
        k, v = (packed.cpu() for packed in pack(k.to(stage.device), v.to(stage.device)))
    odd = Condition.ODD_STRIDES in stage and not pack
    smaller_page = min(k[0], v[0], key=torch.numel)
    usual = pool_layout(stage, smaller_page, case.far == "cache", case.first_page, padded=True)
    usual = replace(usual, odd=odd)
    if Condition.STRIDED_CACHE not in stage:
        return stage.place("k_cache", k, usual), stage.place("v_cache", v, usual), usual.first_row

    def place(name, values, order=None, **changes):
        layout = replace(usual, order=order, **changes)
        turns = odd and case.pool == "separate"
        return stage.place(name, values, stage.odd_form(layout, values) if turns else layout)

    if pack or case.pool == "interleaved":  # a page of K, then a page of V
        pool = place("kv_cache", _joined(k.flatten(1), v.flatten(1)), dense_rows=True)
        halves = pool.split([math.prod(k.shape[1:]), math.prod(v.shape[1:])], 1)
        caches = [half.unflatten(1, x.shape[1:]) for half, x in zip(halves, (k, v), strict=True)]
    elif case.pool == "fused":  # each key, then its value
        caches = place("kv_cache", _joined(k, v), _HEADS_FIRST).split([k.shape[3], v.shape[3]], 3)
    elif case.pool == "alike":  # every stride in common, but that of the pages
        caches = place("k_cache", k), place("v_cache", v, far=False)
    else:  # no stride in common
        v_order = _COLUMNS_FIRST if odd else _HEADS_FIRST
        caches = place("k_cache", k, far=False), place("v_cache", v, v_order)
    return *caches, case.first_page


def _joined(k, v):
    return torch.cat([k.view(torch.uint8), v.view(torch.uint8)], -1).view(k.dtype)
