"""Turns a selection into launches, with each layer's config. It may import the rest of `plan`."""
