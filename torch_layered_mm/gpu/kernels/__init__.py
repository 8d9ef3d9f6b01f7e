"""The Triton parts. Each takes its config as a constexpr, so the layering costs nothing.

They may import `plan.lower.config` alone.
"""
