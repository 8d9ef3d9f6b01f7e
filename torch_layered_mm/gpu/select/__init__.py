"""Chooses and validates the algorithm, the block and the rest. It may import `target` and `problem`."""
