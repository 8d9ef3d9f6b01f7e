"""The Triton parts. Each takes its config from `plan/config.py` as a constexpr, so the layering costs nothing."""
