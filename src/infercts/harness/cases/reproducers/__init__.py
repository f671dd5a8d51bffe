"""Saves a failing case as tensors and a script, which need only torch and the backend."""
