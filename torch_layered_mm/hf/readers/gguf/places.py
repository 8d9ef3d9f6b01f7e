"""Finds each of a model's parameters among a file's tensors, and checks their shapes. It reads no weight."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ....errors import InvalidInputError, UnavailableError
from ..reading import check_shape
from .architectures import COMMON_LAYOUTS, Architecture
from .fields import draft_layers
from .keys import Keys, missing
from .layouts import Layout, Shape
from .rope import ROPE_TENSORS

# Tensors that hold the rows of others, in this order. A file may have either form.
_GATE_AND_UP = {"ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps")}
_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
_NAME = re.compile(r"((?:blk\.\d+\.)?)(\w+)(.*)", re.DOTALL)  # the block, the stem and the suffix


class Piece(NamedTuple):
    name: str
    shape: Shape  # of the whole tensor
    cut: slice | int = slice(None)  # of its first axis
    scale: str | None = None  # the tensor that multiplies it


class Place(NamedTuple):
    pieces: list[Piece]  # whose rows are joined. Without any, every value is `fill`
    layout: Layout  # with `otherwise` only if the pieces are that assembly's
    shape: Shape  # of the parameter, with its axes in the file's order
    fill: float = 0.0


class Places:
    def __init__(self, row: Architecture, keys: Keys, config: Any, shapes: Mapping[str, Shape]) -> None:
        """`shapes` are those of the model's parameters and stored buffers."""
        self._row, self._files, self._config = row, keys.files, config
        names, self._shapes = _name_map(row.name, config.num_hidden_layers), shapes
        self._layouts = {key: self._named_layout(key, names) for key in shapes}
        self._wanted = {layout.name: shapes[key] for key, layout in self._layouts.items()}
        layers = config.num_hidden_layers
        self._drafts = tuple(f"blk.{layer}." for layer in draft_layers(keys))
        self._borrowers = {f"blk.{x}." for x in range(layers - getattr(config, "num_kv_shared_layers", 0), layers)}
        self._left = self._files.entries.keys() - ROPE_TENSORS

    def of(self, key: str) -> Place:
        layout, shape, entries = self._layouts[key], self._shapes[key], self._files.entries
        shape = (*shape[:-2], shape[-1], shape[-2]) if layout.is_transposed else shape
        if pieces := self._pieces(key, name := layout.name or key, shape):
            layout = layout._replace(otherwise=None)
        elif layout.otherwise:
            pieces = [Piece(_parts(name)[0] + x, own) for x, own in layout.otherwise.shapes(self._config).items()]
        else:
            fills = [fill for pattern, fill in self._row.optional.items() if re.search(pattern, name)]
            if not fills:
                raise missing(self._files, name)
            return Place([], layout, shape, fills[0])
        for piece in pieces:
            if piece.name not in entries:
                raise missing(self._files, piece.name)
            if _without_ones(given := entries[piece.name].shape) != _without_ones(piece.shape):
                check_shape(f"{self._files.where([piece.name])}: tensor {piece.name}", given, piece.shape)
            self._left.discard(piece.name)
        return Place([self._with_scale(piece) for piece in pieces], layout, shape)

    def refuse_the_rest(self, model: str) -> None:
        if left := {name for name in self._left if not self._is_unused(name)}:
            raise InvalidInputError(
                f"{self._files.where(left)}: tensor {min(left)} has no place in {model}; expected none"
            )

    def _is_unused(self, name: str) -> bool:
        """By llama.cpp too: a draft layer's, or one for the keys and values of a layer that borrows them."""
        block, stem, _ = _parts(name)
        return block in self._drafts or (block in self._borrowers and stem in ("attn_k", "attn_v", "attn_k_norm"))

    def _named_layout(self, key: str, names: Any) -> Layout:
        layer = re.search(r"\blayers\.(\d+)\.", key)
        patterns = (*self._row.layouts.items(), *COMMON_LAYOUTS.items())
        found, layout = next(
            ((found, x) for pattern, x in patterns if (found := re.search(pattern, key))), (None, None)
        )
        if found and layout and layout.name:
            return layout._replace(name=(f"blk.{layer[1]}." if layer else "") + found.expand(layout.name))
        whole = key if key.endswith((".weight", ".bias")) else f"{key}.weight"
        # An encoder's names lack the prefix.
        name = names.get_name(whole, (".weight", ".bias")) or names.get_name(f"model.{whole}", (".weight", ".bias"))
        return (layout or Layout())._replace(name=name or key)

    def _pieces(self, key: str, name: str, shape: Shape) -> list[Piece]:
        (block, stem, suffix), entries = _parts(name), self._files.entries
        if self._layouts[key].is_stacked:
            count = sum(layout.name == name for layout in self._layouts.values())
            return [Piece(name, (count, *shape), int(key.split(".")[-2]))]
        if name in entries:
            return [Piece(name, shape)]
        if stem in _GATE_AND_UP:
            return [Piece(block + x + suffix, (shape[0], shape[1] // 2, *shape[2:])) for x in _GATE_AND_UP[stem]]
        for fused, stems in _FUSED.items():
            if stem in stems and (whole := block + fused + suffix) in entries:
                sizes = [self._wanted.get(block + x + suffix, (0,))[0] for x in stems]
                start, rows = sum(sizes[: stems.index(stem)]), sum(sizes)
                if block in self._borrowers:  # its keys and values follow, unused
                    rows = max(rows, entries[whole].shape[0])
                return [Piece(whole, (rows, *shape[1:]), slice(start, start + shape[0]))]
        return []

    def _with_scale(self, piece: Piece) -> Piece:
        block, stem, suffix = _parts(piece.name)
        if suffix != ".weight":
            return piece
        self._left.discard(f"{block}{stem}.input_scale")  # for quantized inputs. llama.cpp loads it, and never uses it
        if (name := f"{block}{stem}.scale") not in self._files.entries or name in self._wanted:
            return piece
        if (given := self._files.entries[name].shape) != (1,):
            expected = piece.shape[:1] if stem.endswith("_exps") else (1,)
            check_shape(f"{self._files.where([name])}: tensor {name}", given, expected)
        self._left.discard(name)
        return piece._replace(scale=name)


def _parts(name: str) -> tuple[str, ...]:
    return found.groups() if (found := _NAME.fullmatch(name)) else ("", name, "")


def _without_ones(shape: Shape) -> Shape:
    """ggml drops a leading 1, and the converter that of a convolution."""
    return (*(size for size in shape[:-1] if size != 1), shape[-1])


def _name_map(architecture: str, layers: int) -> Any:
    import gguf

    codes = {name: code for code, name in gguf.MODEL_ARCH_NAMES.items()}
    if architecture not in codes:
        raise UnavailableError(f"the gguf package doesn't know the architecture {architecture}; expected a newer one")
    return gguf.get_tensor_name_map(codes[architecture], layers)
