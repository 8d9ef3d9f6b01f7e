"""Another producer's checkpoint. Its packed weights pass through transformers' loader, which renames and joins them."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from transformers.core_model_loading import WeightConverter

from ..errors import InvalidInputError
from ..nn.experts import named_stacks
from ..nn.weights import is_transposed
from .experts import joined
from .source import LayerSource, Lazy

_EXPERT = re.compile(r"experts\.(\d+)\.\w+$")

Pieces = dict[tuple[int, int], str]  # the layers of one stack, by their expert and their place among its rows


class Foreign(LayerSource):
    def prepare(self, model: Any) -> None:
        super().prepare(model)
        stacked = set()
        for stack, pieces in self._stacks().items():
            layers = [pieces[place] for place in sorted(pieces)]
            self._expect(stack, layers)
            self._drop_biases(layers)
            dense = {
                layer: self.state_dict.pop(f"{layer}.weight") for layer in layers if layer not in self.layers.tensors
            }
            self.state_dict[stack] = Lazy(functools.partial(self._stack, stack, layers, dense))
            stacked.update(layers)
        for layer in (layer for layer in self.layers.tensors if layer not in stacked):
            key = self.own_key(f"{self.module_name(layer)}.weight") or self.own_key(self.renamed(layer))
            if key is not None:
                self._expect(key, [layer])
                if key.endswith(".weight") and getattr(self.holder(key), "bias", None) is None:
                    self._drop_biases([layer])
            stored = f"{layer}.weight" if key is None or key.endswith(".weight") else key
            self.state_dict[stored] = Lazy(functools.partial(self._weight, layer, key))

    def _stacks(self) -> dict[str, Pieces]:
        """Those with a quantized expert. The model's own rules for dense experts say where each one goes."""
        stacks: dict[str, Pieces] = defaultdict(dict)
        dense = (key.removesuffix(".weight") for key in self.state_dict if key.endswith(".weight"))
        known, rules = named_stacks(self.model), [rule for rule in self.rules if isinstance(rule, WeightConverter)]
        for layer in (*self.layers.tensors, *dense):
            if found := _EXPERT.search(layer):
                for rule in rules:
                    target, pattern = rule.rename_source_key(self.renamed(f"{layer}.weight"))
                    if pattern is not None and (key := self.own_key(target)) in known:
                        stacks[str(key)][int(found[1]), rule.source_patterns.index(pattern)] = layer
                        break
        # A dense stack beside a quantized one is ours too: transformers 5.0 can't sort whole stacks among their pieces.
        ours = {self.holder(key) for key, pieces in stacks.items() if self.layers.tensors.keys() & pieces.values()}
        stacks = {key: pieces for key, pieces in stacks.items() if self.holder(key) in ours}
        for key, pieces in stacks.items():
            count, parts = self.shapes[key][0], 2 if key.endswith("gate_up_proj") else 1
            for expert, _ in sorted(
                pieces.keys() ^ {(expert, part) for expert in range(count) for part in range(parts)}
            ):
                raise InvalidInputError(
                    f"{self.where()}: {key} lacks a layer of expert {expert}, or has no such expert; "
                    f"the config expects {count}"
                )
        return stacks

    def _expect(self, key: str, layers: list[str]) -> None:
        self.model.all_tied_weights_keys.pop(key, None)  # it has values of its own
        if self.layers.tensors.keys() >= set(layers):  # any other arrives dense
            stored = sum(tensor.nbytes for tensor in self.layers.mapped(layers).values())
            self.element_sizes[key] = stored / math.prod(self.shapes[key])

    def _drop_biases(self, layers: Iterable[str]) -> None:
        """AutoGPTQ stores zeros for a layer that has none."""
        for layer in layers:
            if (bias := self.state_dict.pop(f"{layer}.bias", None)) is not None and bias.any():
                raise InvalidInputError(
                    f"{self.where([f'{layer}.bias'])}: tensor {layer}.bias is not zero; the config expects no bias"
                )

    def _weight(self, layer: str, key: str | None) -> Tensor:
        if key is None:  # transformers may join it with another
            return self.layers.read(layer, self.model.config.dtype, layer)
        module = self.holder(key)
        kind = "Embedding" if isinstance(module, nn.Embedding) else "Linear"
        weight: Tensor = self.layers.read(layer, self.model.config.dtype, layer, key.removesuffix(".weight"), kind=kind)
        weight = weight.mT if is_transposed(module) else weight
        self.check_shape(layer, weight, self.shapes[key])
        return weight if self.can_stay_packed(key) else weight.dequantize()

    def _stack(self, key: str, layers: list[str], dense: dict[str, Tensor]) -> Tensor:
        dtype, turns = self.model.config.dtype, is_transposed(self.holder(key))
        mapped, (count, *matrix) = self.layers.mapped(layer for layer in layers if layer not in dense), self.shapes[key]
        n, k = reversed(matrix) if turns else matrix
        pieces = []
        for layer in layers:
            names = layer, self.renamed(f"{layer}.weight").removesuffix(".weight")
            pieces.append(
                dense[layer].to(dtype) if layer in dense else self.layers.read(layer, dtype, *names, mapped=mapped)
            )
            self.check_shape(layer, pieces[-1], (n * count // len(layers), k))
        del mapped
        stack = joined(f"{self.where()}: {key}", pieces, count)
        return stack.mT if turns else stack
