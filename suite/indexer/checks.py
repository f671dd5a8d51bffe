"""The comparisons that the indexer's cases share: the writers' bytes, and selections."""

import torch

from infercts.harness.cases.checks import Mismatch, assert_identical, first_true
from reference.indexer_fp8 import is_between
from reference.mxfp4 import is_zero_group, meaningful_bits
from reference.selection import misselection

STALE = 7_654_321  # what index outputs start as: neither an index nor -1
LARGEST_SCALE = 252  # that logits are promised for


def stale_indices(stage, name, rows, k, far=False):
    stage.unordered.add(name)
    return stage.input(name, torch.full((rows, k), STALE, dtype=torch.int32), far, writable=True)


def own_logits(returned, layout):
    """With fp8, a kernel that allocates its logits may return them."""
    return returned if layout.fp8 and isinstance(returned, torch.Tensor) else None


def assert_like(name, got, like):
    if (got.dtype, got.shape) != (like.dtype, like.shape):
        shown = (f"{x.dtype} {list(x.shape)}" for x in (got, like))
        raise Mismatch(f"{name} are {', and not '.join(shown)}")


def assert_selection(name, picked, scores, eligible, locate, tolerance=0.0):
    if wrong := misselection(scores, eligible, picked, tolerance):
        row, what = wrong
        raise Mismatch(f"{name}[{row}] ({locate(row)}): {what}")


def bits_that_count(values, scales):
    """Masks for a fused writer's bytes: not a zero's sign, nor the scale of a group of zeros."""
    return meaningful_bits(values), torch.full_like(scales, 255).masked_fill(
        is_zero_group(values), 0
    )


def assert_codes(name, got, least, greatest, fp8, locate=None):
    """fp8 codes, each from its least to its greatest. Most have only one to be."""
    if got.shape == least.shape and got.dtype == least.dtype:
        got = torch.where(is_between(got, least, greatest, fp8), least, got)
    assert_identical(name, got, least, locate)


def assert_bytes(name, got, want, counting, locate=None):
    """Identical in the bits that count. A scale that does not count must still be usable."""
    if got.shape == want.shape and got.dtype == want.dtype:
        if (unusable := (counting == 0) & (got > LARGEST_SCALE)).any():
            at = first_true(unusable)
            raise Mismatch(f"{name}{list(at)}, the scale of a group of zeros, is {int(got[at])}")
        got = torch.where((got ^ want) & counting == 0, want, got)
    assert_identical(name, got, want, locate)
