"""Triton backends that want more shared memory than SM12.0 has. Only their builds matter."""

import triton
import triton.language as tl


@triton.jit
def square(matrix, SIZE: tl.constexpr):
    offs = tl.arange(0, 64)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    left, right = tl.load(matrix + offs), tl.load(matrix + 64 * SIZE + offs)
    corner = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    tl.store(matrix + corner, tl.dot(left, tl.trans(right)).to(tl.bfloat16))


class TooLarge:
    def sconv(self, x, *_):
        square[(1,)](x.new_zeros(128, 1024), 1024)


class Autotuned:
    """Its second config fits."""

    def __init__(self):
        configs = [triton.Config({"SIZE": size}) for size in (1024, 64)]
        self.kernel = triton.autotune(configs, key=[])(square)

    def sconv(self, x, *_):
        self.kernel[(1,)](x.new_zeros(128, 1024))
