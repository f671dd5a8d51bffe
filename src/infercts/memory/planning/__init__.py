"""Planners. Each picks the first launch that fits from a fixed order, priced by the estimator."""
