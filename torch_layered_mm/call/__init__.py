"""The operator's contract: its arguments, their checks, strategies and activations. It may import `quant`."""
