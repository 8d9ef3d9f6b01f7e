"""Compiles a plan's launches and runs them. `devices.py` is the way in, and imports Triton only when it must."""
