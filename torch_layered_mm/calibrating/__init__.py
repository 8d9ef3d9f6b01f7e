"""Quantizes a model in view of its inputs, and spends a budget of bits where it helps the most."""
