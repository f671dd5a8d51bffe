"""The compute buffer: one microbatch's graph, scheduled on the devices and then allocated."""
