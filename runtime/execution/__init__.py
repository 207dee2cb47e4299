"""Execution graphs in the format `doppler.execution/v1`, which select a model's kernels."""
