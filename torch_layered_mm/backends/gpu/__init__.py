"""Products in Triton kernels, on a card or in the interpreter. It may import `plan`, and `kernels` once one runs."""

from .binding import encoder_key, facts_of, prepare, prepare_encoder, prepare_grouped, prepare_outer_sums

__all__ = ["encoder_key", "facts_of", "prepare", "prepare_encoder", "prepare_grouped", "prepare_outer_sums"]
