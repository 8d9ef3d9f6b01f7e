"""A GGUF file as a transformers model. `architectures.py` has a row for each architecture."""
