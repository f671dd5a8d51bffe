"""Wrong and unusual backends, each a small change to the right one."""

import dataclasses

import torch

from infercts import Scope, Unsupported
from infercts.backends import load_backend
from suite.selftest.backends.right import Right


class LosesOneKey(Right):
    def visible(self, key, position, window):
        return super().visible(key, position, window) & (key != 23_456)


class LosesASplit(Right):
    def visible(self, key, position, window):
        return super().visible(key, position, window) & (key // 2048 != 9)


class WindowTooWide(Right):
    def visible(self, key, position, window):
        return super().visible(key, position, window + 1)


class SeesTheNextKey(Right):
    def visible(self, key, position, window):
        return super().visible(key, position + 1, window + 1)


class RoundsScores(Right):
    def scores(self, q, k, scoring):
        return super().scores(q, k, scoring).bfloat16().float()


class NarrowAccumulator(Right):
    def weigh(self, weight, v):
        total = 0
        for tile in zip(weight.split(64, -1), v.split(64), strict=True):
            total = (total + super().weigh(*tile)).bfloat16().float()
        return total


class TruncatesTheOutput(Right):
    def store(self, out, values):
        out.copy_((values.view(torch.int32) & -(2**16)).view(torch.float32))


class OverflowsInTanh(Right):
    def cap(self, score, softcap):
        growth = (score / softcap).exp()
        return softcap * (growth - 1 / growth) / (growth + 1 / growth)


class ReadsWholePages(Right):
    def gather(self, cache, pages, first, end):
        return super().gather(cache, pages, first, None)


class AssumesConsecutivePages(Right):
    def page_numbers(self, table_row, keys, page_size):
        pages = super().page_numbers(table_row, keys, page_size)
        return pages.min() + torch.arange(len(pages), device=pages.device)


class SixteenBitPages(Right):
    def page_numbers(self, table_row, keys, page_size):
        return super().page_numbers(table_row, keys, page_size) & 0xFFFF


class WrapsOffsets(Right):
    def gather(self, cache, pages, first, end):
        return super().gather(cache, pages * cache.stride(0) % 2**31 // cache.stride(0), first, end)


class WritesPastEachHead(Right):
    def store(self, out, values):
        if out.stride(1) > out.shape[2]:
            out.as_strided((*out.shape[:2], out.shape[2] + 1), out.stride()).zero_()
        out.copy_(values)


class ScribblesOnQ(Right):
    def paged_attention(self, q, *rest):
        super().paged_attention(q, *rest)
        q[0] *= 2


class TrustsItsScratch(Right):
    def plan_attention(self, q, k_cache, v_cache, batch, scoring, planning):
        return planning.workspace([1], torch.float32)

    def paged_attention(self, q, k_cache, v_cache, out, batch, scoring, step):
        super().paged_attention(q, k_cache, v_cache, out, batch, scoring, step)
        out += step


class OverrunsItsScratch(Right):
    def plan_attention(self, q, k_cache, v_cache, batch, scoring, planning):
        planning.workspace([4], torch.float32).as_strided([5], [1]).fill_(1)


class RemembersLengths(Right):
    def plan_attention(self, q, k_cache, v_cache, batch, scoring, planning):
        if getattr(self, "batch", None) is not batch:
            self.batch, self.lengths = batch, batch.seq_lens.clone()

    def paged_attention(self, q, k_cache, v_cache, out, batch, scoring, step):
        stale = dataclasses.replace(batch, seq_lens=self.lengths)
        super().paged_attention(q, k_cache, v_cache, out, stale, scoring, step)


class PlansLengthsIntoTheGraph:
    """The builtin kernel on a fresh copy of the lengths, which a replay never sees change."""

    def plan_attention(self, q, k_cache, v_cache, batch, scoring, planning):
        return dataclasses.replace(batch, seq_lens=batch.seq_lens.clone())

    def paged_attention(self, q, k_cache, v_cache, out, batch, scoring, step):
        builtin = load_backend("builtin").implementation
        builtin.paged_attention(q, k_cache, v_cache, out, step, scoring, None)


class StoresPaddingRows(Right):
    def stored_rows(self, slots):
        return torch.ones_like(slots, dtype=torch.bool)


class InheritsHistory(Right):
    def has_history(self, position):
        return torch.ones_like(position, dtype=torch.bool)


class RoundsBeforeTheResidual(Right):
    def finish(self, total, x, stream):
        return torch.nn.functional.silu(total).bfloat16() + x


class LeavesPadding(Right):
    def pad(self, seq_idx, query_start):
        pass


class OwnLayout(Right):
    """Right, on five-dimensional caches like those of ROCm's kernels."""

    def pack_kv_cache(self, k, v):
        return tuple(x.unflatten(3, (-1, 8)).permute(0, 2, 3, 1, 4) for x in (k, v))

    def paged_attention(self, q, k_cache, v_cache, *rest):
        assert k_cache[0].is_contiguous()
        caches = (x.permute(0, 3, 1, 2, 4).flatten(3) for x in (k_cache, v_cache))
        super().paged_attention(q, *caches, *rest)


class AllocatesItsOutput(Right):
    def sconv(self, x, weight, state, out, batch, stream):
        own = torch.empty_like(x)
        super().sconv(x, weight, state, own, batch, stream)
        return own


class Narrow:
    """Declares a small scope, and holds the suite to it."""

    def __init__(self):
        without = ["sinks", "prefill", "fp8-cache", "strided-io", "odd-strides"]
        self.supports = {
            "paged_attention": Scope(
                dtypes=[torch.float16], head_sizes=[64], page_sizes=[32], without=without
            )
        }

    def paged_attention(self, q, k_cache, v_cache, out, batch, scoring, step):
        assert (q.dtype, k_cache.dtype) == (torch.float16, torch.float16)
        assert (q.shape[2], *v_cache.shape[1::2]) == (64, 32, 64)
        assert scoring.sinks is None
        assert batch.max_query_len <= 16
        assert q.is_contiguous()
        Right().paged_attention(q, k_cache, v_cache, out, batch, scoring, step)


class Unpadded(Right):
    """Likewise, for an engine that neither pads nor keeps idle requests."""

    def __init__(self):
        scope = Scope(without=["padding", "empty-requests"])
        self.supports = {"sconv": scope, "sconv_seq_metadata": scope}

    def sconv_seq_metadata(self, starts, num_reqs, actual, seq_idx, query_start, padded):
        assert padded == actual
        assert starts[: num_reqs + 1].diff().all()
        super().sconv_seq_metadata(starts, num_reqs, actual, seq_idx, query_start, padded)

    def sconv(self, x, weight, state, out, batch, stream):
        assert (batch.slot_mapping >= 0).all()
        assert len(batch.seq_idx.unique()) == len(batch.block_table)
        super().sconv(x, weight, state, out, batch, stream)


class Refuses(Right):
    def sconv_seq_metadata(self, starts, num_reqs, *rest):
        if num_reqs == 500:
            raise Unsupported("too many <requests> \x1b[31m")
        super().sconv_seq_metadata(starts, num_reqs, *rest)
