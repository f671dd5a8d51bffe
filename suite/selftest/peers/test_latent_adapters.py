"""The latent adapters' own work, with plain torch in place of kernels that need a card."""

from types import SimpleNamespace

import pytest
import torch

from infercts import AttentionBatch, Keys, Scoring
from infercts.backends import plain as backend
from infercts.backends.peers.aiter_ops import latent as aiter
from infercts.backends.peers.flashinfer_ops import latent as flashinfer
from infercts.backends.peers.vllm_ops import flash_mla
from infercts.backends.peers.vllm_ops import latent as vllm
from infercts.backends.plain import latent as plain
from infercts.protocol import Condition
from suite.common.operation import check
from suite.latent.case import DenseCase, SparseCase
from suite.latent.operations import DENSE, SPARSE
from suite.naming import named

pytestmark = pytest.mark.selftest


def _results(q):
    return q.new_empty(*q.shape[:2], 512), torch.empty(q.shape[:2])


def _from_ragged(cache, format, slots, starts):
    place = starts[:-1, None] + torch.arange(int(starts.diff().max()))
    return Keys(cache, format, slots[place.clamp(max=len(slots) - 1)], starts.diff())


def flash_mla_with_kvcache(q, cache, table, cache_seqlens, head_dim_v, **given):
    schedule, (requests, each), rows = (
        given["tile_scheduler_metadata"],
        q.shape[:2],
        q.flatten(0, 1),
    )
    schedule.tile_scheduler_metadata = schedule.num_splits = torch.zeros(1)
    scoring = Scoring(given["softmax_scale"], sinks=given.get("attn_sink"))
    out, lse = _results(rows)
    if table is not None:  # a short request's first rows see no key
        new = cache_seqlens.clamp(max=each)
        real = (torch.arange(each) >= each - new[:, None]).flatten()
        batch = AttentionBatch(torch.cat([new[:1] * 0, new.cumsum(0)]), cache_seqlens, table, 0, 0)
        plain.latent_attention(
            rows[real], cache[:, :, 0], *(own := _results(rows[real])), batch, scoring
        )
        out[real], lse[real] = own
    else:
        format, slots = {584: "v4", 656: "v32"}[cache.shape[3]], given["indices"][:, 0]
        lengths = given.get("topk_length", torch.full((requests,), slots.shape[1]))
        sources = [Keys(cache[:, :, 0], format, slots, lengths)]
        if "extra_k_cache" in given:
            lists = given["extra_indices_in_kvcache"][:, 0], given["extra_topk_length"]
            sources.append(Keys(given["extra_k_cache"][:, :, 0], format, *lists))
        plain.sparse_attention(rows, sources, out, lse, scoring)
    out, lse = out.unflatten(0, (requests, each)), lse.nan_to_num(neginf=torch.inf)
    if table is not None and "out" in given:
        assert given["out"].shape == (requests, 1, each * q.shape[2], 512)
    return given.get("out", out).view_as(out).copy_(out), lse.unflatten(0, (requests, each)).mT


FlashMLASchedMeta = SimpleNamespace


def decode_attention_fwd(
    q, keys, values, out, lse, table, lengths, scratch, splits, scale, _, **given
):
    batch = AttentionBatch(
        torch.arange(int((lengths > 0).sum()) + 1), lengths[lengths > 0], table, 1, 0
    )
    scoring = Scoring(scale, k_descale=given["k_scale"])
    plain.latent_attention(q, keys[:, :, 0], out, lse, batch, scoring)


def mla_decode_fwd(q, keys, out, rows, starts, slots, last_page_lengths, longest, sm_scale):
    sources = [_from_ragged(keys[:, 0], "plain", slots, starts)]
    plain.sparse_attention(q, sources, out, None, Scoring(sm_scale))


def pa_decode_sparse(q, cache, slots, starts, sinks, scale, **extra):
    sources = [_from_ragged(cache, "v4", slots, starts)]
    if extra:
        lists = extra["extra_indices"], extra["extra_indptr"]
        sources.append(_from_ragged(extra["extra_cache"], "v4", *lists))
    plain.sparse_attention(q, sources, out := _results(q)[0], None, Scoring(scale, sinks=sinks))
    return out


def trtllm_batch_decode_sparse_mla_dsv4(q, cache, workspace, slots, out, **given):
    sources = [Keys(cache[:, :, 0], "v4", slots, given["swa_topk_lens"])]
    lists = given["extra_sparse_indices"], given["extra_sparse_topk_lens"]
    sources.append(Keys(given["compressed_kv_cache"][:, :, 0], "v4", *lists))
    plain.sparse_attention(
        q, sources, out, None, Scoring(given["bmm1_scale"], sinks=given["sinks"])
    )


RAGGED = DenseCase(requests=((1, 70), (3, 130), (2, 2)), lse=True)
UNIFORM = RAGGED.but(requests=((2, 70), (2, 9)), off=(Condition.EMPTY_REQUESTS, Condition.PADDING))
LISTS = SparseCase(lengths=(70, 0, 5), holes="scattered")
TWO_SOURCES = LISTS.but(second=(0, 0, 65), sinks=True)


@named(
    "row",
    {
        "flashmla-ragged": (flash_mla, flash_mla.ADAPTERS[0], RAGGED),
        "flashmla-uniform": (flash_mla, flash_mla.ADAPTERS[0], UNIFORM),
        "flashmla-v4": (flash_mla, flash_mla.ADAPTERS[1], TWO_SOURCES),
        "flashmla-v32": (flash_mla, flash_mla.ADAPTERS[1], LISTS.but(format="v32", lse=True)),
        "vllm-triton": (vllm, vllm.triton_dense(), RAGGED.but(fp8=True)),
        "aiter-dense": (aiter, aiter.DENSE, DENSE.typical),
        "aiter-plain": (aiter, aiter.PLAIN, LISTS),
        "aiter-v4": (aiter, aiter.V4, TWO_SOURCES),
        "flashinfer-v4": (flashinfer, flashinfer.ADAPTER, TWO_SOURCES),
    },
)
def test_kernel_gets_the_keys_that_each_row_sees(rig_with, monkeypatch, row):
    (module, adapter, case), name = row, row[1].function.__name__
    monkeypatch.setattr(pytest, "skip", pytest.fail)
    monkeypatch.setattr(flashinfer, "_WORKSPACE_BYTES", 256)
    monkeypatch.setattr(module, "entry", lambda dotted: globals()[dotted.rpartition(".")[2]])
    for function in adapter.function, adapter.planner:
        monkeypatch.setattr(backend, function.__name__, function, raising=False)
    monkeypatch.setitem(backend.supports, name, adapter.scope)
    rig = rig_with("torch")
    check(rig, DENSE if name == DENSE.name else SPARSE, case)
    assert rig.bound_used > 0
