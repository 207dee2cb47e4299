"""Proving a plan against the unsharded model, and a run against its record."""
