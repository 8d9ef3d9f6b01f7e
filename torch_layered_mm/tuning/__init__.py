"""`warmup` and `tune`, with their cases and the timer. It may import `nn` and `backends`."""
