"""What is computed, and by what: graphs, model families, weights and providers."""
