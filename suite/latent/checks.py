"""Judges results on the host against an oracle's answer."""

import torch

from infercts.harness.cases.checks import Mismatch, assert_within, first_true


def assert_answer(answer, out, lse=None, locate=lambda row: f"row {row}"):
    """Returns the largest fraction of a bound that was used."""

    def element(index):
        return ", ".join([locate(index[0]), f"head {index[1]}"])

    used = assert_within("out", out, answer.out, answer.bound, element)
    if lse is None:
        return used
    is_empty = answer.lse == -torch.inf
    if (wrong := is_empty & (lse != -torch.inf)).any():
        index = first_true(wrong)
        raise Mismatch(
            f"lse{list(index)} ({element(index)}) is {float(lse[index]):.8g}, "
            "but with no key it must be -inf"
        )
    got, want = lse.masked_fill(is_empty, 0), answer.lse.masked_fill(is_empty, 0)
    return max(used or 0, assert_within("lse", got, want, answer.lse_bound, element) or 0)
