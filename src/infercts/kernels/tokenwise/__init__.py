"""The Triton kernels of the per-token steps."""
