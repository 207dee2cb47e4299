"""Back ends that execute subgraphs."""
