"""Measuring this machine: its matrix kernels and its tiers of memory."""
