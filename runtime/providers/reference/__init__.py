"""The NumPy provider: plain enough to be judged by eye, and the judge of all else."""
