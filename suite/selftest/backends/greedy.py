"""Triton kernels and backends that would not launch on some target. Only their builds matter."""

import torch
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


class AsksTheCard:
    """Chooses its tile as real wrappers do, from what torch says of the device."""

    def sconv(self, x, *_):
        assert x.is_cuda
        assert [n for n, b in triton.backends.backends.items() if b.driver.is_active()] == [
            "nvidia"
        ]
        is_hopper = torch.cuda.get_device_capability(x.device) == (9, 0)
        square[(1,)](torch.zeros(128, 1024, dtype=x.dtype, device="cuda"), 512 if is_hopper else 64)


@triton.jit
def ragged(x):
    tl.store(x + tl.arange(0, 3), 0)


class DoesNotCompile:
    def sconv(self, x, *_):
        ragged[(1,)](x)


@triton.jit
def fp4_product(values, scales, out, ROWS: tl.constexpr):
    rows = tl.arange(0, ROWS)[:, None]
    operand = tl.load(values + rows * 64 + tl.arange(0, 64)[None, :])
    scale = tl.load(scales + rows * 4 + tl.arange(0, 4)[None, :])
    product = tl.dot_scaled(operand, scale, "e2m1", tl.trans(operand), scale, "e2m1")
    tl.store(out + rows * ROWS + tl.arange(0, ROWS)[None, :], product)


def launch_fp4_product():
    data = torch.zeros(64, 64, dtype=torch.uint8)
    fp4_product[(1,)](data, data, torch.zeros(64, 64), 64)


@triton.jit
def crowded_loop(x, rounds):
    offs = tl.arange(0, 64 * 32)
    total = tl.load(x + offs)
    for _ in range(rounds):
        total += total * tl.sum(total)
    tl.store(x + offs, total)


def launch_crowded_loop():
    crowded_loop[(1,)](torch.zeros(64 * 32), 5, num_warps=1, maxnreg=32)


def launch_square(size):
    square[(1,)](torch.zeros(128, size, dtype=torch.bfloat16), size)
