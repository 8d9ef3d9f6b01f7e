"""GGUF: its files, and the blocks of its tensor types."""
