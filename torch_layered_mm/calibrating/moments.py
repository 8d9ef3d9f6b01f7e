"""What a layer's inputs say about its weight, and the weight that is quantized in view of them."""

import torch
from torch import Tensor

from ..errors import InvalidInputError
from ..integers import cdiv
from ..quant.dtypes import wide
from ..quant.encode import encode
from ..quant.feedback import Factor, encode_with_feedback, factor_of
from ..quant.recipe import Recipe
from ..tensor.subclass import QuantizedTensor, wrap

MIN_TOKENS = 32
MAX_FEEDBACK_WIDTH = 2**15  # a wider layer's Hessian takes over 4 GiB, so it only gets its scales weighted
# A Hessian of few tokens is mostly noise off its diagonal, which so grows by this times K over the tokens.
DAMPING = 4
# The share of the earlier layers' error that a layer cancels. More than half fits the sample's noise.
CORRECTION = 0.5
# Of the mean diagonal. Without it, a few tokens' huge activations would own a layer, at the cost of all the others.
FLOOR = 0.1
_BANDS = 4


class Moments:
    """Sums over the rows x̃ that a layer gets in the quantized model, and x in the dense one."""

    def __init__(self, weight: Tensor) -> None:
        width, self.tokens = weight.shape[-1], 0
        # x̃ᵀ x̃, which is only right from the diagonal up.
        shape = (width, width) if width <= MAX_FEEDBACK_WIDTH else (width,)
        self._hessian = torch.zeros(shape, dtype=wide(weight.dtype), device=weight.device)
        self._drift: Tensor | None = None  # (x - x̃)ᵀ x̃
        self._factors: dict[int, Factor] = {}

    def add(self, rows: Tensor, dense_rows: Tensor | None = None) -> None:
        rows, hessian = rows.to(self._hessian), self._hessian
        if rows.shape[1] != len(hessian):
            raise InvalidInputError(f"calibration gives a layer rows of {rows.shape[1]}; expected its {len(hessian)}")
        self.tokens += len(rows)
        if hessian.dim() == 1:
            hessian += rows.square().sum(0)
            return
        band = cdiv(len(hessian), _BANDS)
        for start in range(0, len(hessian), band):
            hessian[start : start + band, start:].addmm_(rows[:, start : start + band].T, rows[:, start:])
        if dense_rows is not None and dense_rows.shape == rows.shape:
            drift = dense_rows.to(hessian) - rows
            # Where the two models have routed otherwise, the rows are those of different tokens.
            drift *= drift.norm(dim=1, keepdim=True) < 0.7 * rows.norm(dim=1, keepdim=True)
            self._drift = drift.T @ rows if self._drift is None else self._drift.addmm_(drift.T, rows)

    @property
    def _energies(self) -> Tensor:
        return self._hessian if self._hessian.dim() == 1 else self._hessian.diagonal()

    @property
    def is_finite(self) -> bool:
        return bool(self._energies.isfinite().all() and (self._drift is None or self._drift.sum().isfinite()))

    @property
    def shortcoming(self) -> str:
        """Why they can't calibrate a weight."""
        if self.tokens < MIN_TOKENS:
            return f"it saw fewer than {MIN_TOKENS} tokens"
        return "" if self._energies.any() else "it saw only zeros"

    def _damped_energies(self) -> Tensor:
        """In units of their mean."""
        energies = self._energies / self._energies.mean()
        return energies * (1.01 + DAMPING * len(energies) / self.tokens) + FLOOR

    def _factor(self, group: int) -> Factor:
        if group not in self._factors:
            hessian = self._hessian.triu(1).div_(self._energies.mean())
            hessian = hessian + hessian.T
            hessian.diagonal().copy_(self._damped_energies())
            self._factors = {group: factor_of(hessian, group)}
        return self._factors[group]

    def quantized(self, weight: Tensor, recipe: Recipe) -> QuantizedTensor:
        """Of an (N, K) weight."""
        recipe = recipe._replace(search=True).checked_for(weight)
        if self._hessian.dim() == 1:
            return wrap(encode(weight, recipe, self._damped_energies()), weight.dtype)
        factor, target = self._factor(recipe.scheme.block[1]), weight.to(self._hessian.dtype, copy=True)
        if self._drift is not None:  # towards the weight that gives the dense outputs for these inputs
            for rows in target.split(4096):
                rows.add_(factor.solve(rows @ self._drift), alpha=CORRECTION / self._energies.mean().item())
        return wrap(encode_with_feedback(target, recipe, factor, weight.dtype), weight.dtype)
