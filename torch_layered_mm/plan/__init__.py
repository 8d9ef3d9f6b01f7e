"""From a checked call to launches for a device, with no Triton and no GPU. It may import `call`.

`planner.py` is the way in. Each of `target`, `problem`, `select` and `lower` imports only those before it.
"""
