"""Short causal convolution over paged state, and its sequence metadata."""
