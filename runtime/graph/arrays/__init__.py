"""Graphs of general array ops, with ONNX's semantics and fixed shapes."""
