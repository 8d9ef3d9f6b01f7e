"""What a device can do, and its compiler's faults. It may import `quant`."""
