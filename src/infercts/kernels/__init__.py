"""Triton kernels and their host-side planners. Only `*_kernel` modules import Triton."""
