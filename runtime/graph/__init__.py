"""A model as typed ops over tensors whose row counts are symbolic."""
