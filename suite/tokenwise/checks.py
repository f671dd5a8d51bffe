"""Judges the results that no bound describes: a cache's bytes, and filtered logits."""

import torch

from infercts.harness.cases.checks import Mismatch, assert_identical, first_true
from reference import latent_cache, stores
from reference.sampling import kept_counts


def _bits(x):
    return x.view(torch.uint8 if x.element_size() == 1 else torch.int16)


def assert_one_of(name, got, choices):
    """Each element has the bits of any of the choices."""
    want = _bits(choices[0])
    for choice in choices[1:]:
        want = _bits(choice).where(_bits(choice) == _bits(got), want)
    assert_identical(
        name, got, want.view(choices[0].dtype), lambda _: "page, entry, and place there"
    )


def stored(before, slots, rows):
    """The cache with row n in slot n. No slot is negative, and the rows repeat if they are few."""
    after, twins = before.clone(), torch.arange(len(slots)) % max(len(rows), 1)
    _bits(after)[slots // before.shape[1], slots % before.shape[1]] = _bits(rows)[twins]
    return after


def judge_store(name, got, before, slots, x, descale=None):
    """The slots have the rows of x, and nothing else has changed."""
    choices = stores.entries(x, before.dtype, descale)
    assert_one_of(name, got, [stored(before, slots, rows) for rows in choices])


def judge_packed_store(name, got, before, slots, x, format):
    """The same for the formats v32 and v4. A key's pad byte may hold anything."""
    twins = torch.arange(len(slots)) % max(len(x), 1)
    place = slots // got.shape[1], slots % got.shape[1]
    found = latent_cache.fields(got, format)
    codes, scales, rotary = stores.packed_fields(x, format, found.scales[place][: len(x)])
    choices = [before.clone() for _ in codes]
    for choice, own_codes in zip(choices, codes, strict=True):
        parts = own_codes[twins], scales[twins], rotary[twins], found.pad[place]
        for field, rows in zip(latent_cache.fields(choice, format), parts, strict=True):
            field[place] = rows
    assert_one_of(name, got, choices)


def judge_filter(got, logits, k, p):
    if not len(logits):
        return
    ordered, is_kept = logits.sort(descending=True).values, got != -torch.inf
    (fewest, most), count = kept_counts(ordered, k, p), is_kept.sum(1)
    if (is_wrong := (count < fewest) | (count > most)).any():
        (row,) = first_true(is_wrong)
        given = [f"{name} = {x[row]:.6g}" for name, x in (("k", k), ("p", p)) if x is not None]
        raise Mismatch(
            f"{int(is_wrong.sum())} of {len(got)} rows keep a wrong number of logits. The first is "
            f"row {row} ({', '.join(given)}):\n"
            f"  got {count[row]}, expected {fewest[row]} to {most[row]}"
        )
    last = ordered.gather(1, count[:, None] - 1)
    belongs = (logits > last) | ((logits == last) & is_kept)
    assert_identical("logits", got, logits.where(belongs, -torch.inf))
