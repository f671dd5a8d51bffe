"""A right backend, but for a device-side assert that batches of 500 tokens trip."""

import triton
import triton.language as tl

from infercts import Scope
from suite.selftest.backends.right import Right

supports = {"sconv_seq_metadata": Scope(without=["graph"])}


@triton.jit(debug=True)
def refuse_500_tokens(starts, last):
    tl.device_assert(tl.load(starts + last) != 500, "500 tokens")


def sconv_seq_metadata(starts, num_reqs, *rest):
    Right().sconv_seq_metadata(starts, num_reqs, *rest)
    refuse_500_tokens[(1,)](starts, num_reqs * starts.stride(0))
