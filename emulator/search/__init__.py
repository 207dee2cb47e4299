"""Finding the best plan: screen every layout, then simulate the leaders."""
