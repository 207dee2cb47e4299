"""Who computes which part: plans, the sharding pass, placement and memory."""
