"""Native code that reads 16 bytes beside `lengths`, and drops them."""

import ctypes
import os

from infercts.backends import plain


def topk(logits, lengths, out):
    is_before = os.environ.get("STRAY_READ") == "before"
    ctypes.string_at(lengths.data_ptr() + (-16 if is_before else lengths.nbytes), 16)
    plain.topk(logits, lengths, out)
