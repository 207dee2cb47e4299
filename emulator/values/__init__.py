"""What `run` adds to `simulate`: prompts, weights, real KV pages and chosen tokens."""
