"""Doppler's emulation config: its merge, its checks, and the chip that it describes."""
