"""From a model configuration to its graph."""
