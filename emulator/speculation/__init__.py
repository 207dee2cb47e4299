"""Speculative decoding: its options, and the values of its drafts and trees."""
