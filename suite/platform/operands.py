"""Float64 values as a card's small types, and matrix products of them. torch converts nothing."""

import torch

from infercts.results.records import Outcome
from reference.formats import FORMATS
from reference.mxfp4 import quantize

DTYPES = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "e4m3fn": torch.float8_e4m3fn,
    "e4m3fnuz": torch.float8_e4m3fnuz,
}


def own_format(rig, name):
    """The card's flavour for "fp8". The case ends here if the card lacks the type."""
    lacks_fp4_dot = name == "e2m1" and rig.target.is_amd and rig.target.fp4_dot == "unpacked"
    if lacks_fp4_dot or (name == "fp8" and rig.target.fp8 is None):
        rig.skip(Outcome.NOT_APPLICABLE, f"{rig.target.arch} does not multiply {name}")
    return rig.target.fp8 if name == "fp8" else name


def from_codes(codes, name):
    width = {1: torch.uint8, 2: torch.int16}[DTYPES[name].itemsize]
    return codes.to(width).view(DTYPES[name])


def values_of(tensor, name):
    if name == "fp32":
        return tensor.cpu().double()
    codes = tensor.cpu().view({1: torch.uint8, 2: torch.int16}[tensor.element_size()])
    return FORMATS[name].values()[codes.long()]


def encoded(x, name):
    """x must be exact in the type."""
    form = FORMATS[name]
    codes = torch.bucketize(x.abs().contiguous(), form.midpoints()) + form.sign_bit * (x < 0)
    assert torch.equal(form.values()[codes], x), f"an operand is not exact in {name}"
    return from_codes(codes, name)


def multiply(probes, device, a, b, name):
    """Sums a[p, s] b[p, s]^T over s, from [p, s, 64, 128]. Returns that, and the kernel."""
    out = torch.full((len(a), 64, 64), torch.nan, device=device)
    if name == "e2m1":
        parts = [part.to(device) for x in (a, b) for part in quantize(x)]
        kernel = probes.multiply_fp4[(len(a),)](*parts, out)
    else:
        left, right = (encoded(x, name).to(device) for x in (a, b))
        kernel = probes.multiply[(len(a),)](left, right, out, a.shape[1], num_stages=1)
    return out.cpu().double(), kernel
