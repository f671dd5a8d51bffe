"""Quantisers and the scaled matrix product."""
