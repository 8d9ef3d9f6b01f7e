"""Quantizes a model in view of its inputs, and spends a budget of bits where it helps the most.

The dense model and the quantized one go through the inputs side by side, and each layer is quantized as they reach it.

1. The layer's inputs give a Hessian. Its diagonal grows by 4 K over the count of tokens, as the rest of it is mostly
   noise when those are few, and by a tenth of its mean, so that a few huge activations don't own the layer.
2. The weight moves halfway towards the one that would give the dense outputs from the quantized model's inputs.
3. Columns are rounded in turn, and each moves to cancel the errors so far, as in GPTQ. A group's scales are searched
   when its turn comes, weighted by what each column's error costs.
"""
