"""Other people's kernels as backends. No library is imported until its backend is asked for."""
