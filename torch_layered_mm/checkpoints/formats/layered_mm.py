"""This package's own safetensors format: plain tensors, and a table of the layers in each file's metadata.

`config.json` has a `quantization_config` with `"quant_method": "layered_mm"` and `"format_version": 1`. Each file's
metadata has the key `layered_mm`, whose value is JSON:

    format_version  see `TABLE_VERSIONS`
    save            a random stamp. Shards with different stamps are refused
    layers          for each `Linear` by name: any `activation`, `activation_scheme` and `strategy`; if it is quantized,
                    its `scheme`, `dim` and `parts`; the modules `tied` to it; and `stored_as`, a name in place of its
                    own where transformers would join its tensors with another layer's
    fused           the MLPs that `fuse_swiglu` changed
    weights         the same for each other quantized tensor, such as experts or an embedding, always with `stored_as`,
                    which for an embedding is its module's name unless transformers would rename that
    experts         any `activation_scheme` and `strategy` of each module of experts
    calibration     for each module that has any: its calibrated tensors as a dtype and values, and what they mean

A quantized layer's parts are the tensors `weight` (the codes) and `weight_<part>`, named and shaped as for
`from_parts`. `weight_scheme` has the scheme and the axis of K as text, by which `load_state_dict` knows that the parts
fit. The codes have one more leading dimension of 1, so that no reader takes them for a dense weight. A tied weight is
stored once.
"""

import json
import uuid
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...errors import InvalidInputError
from ...quant.part_table import PARTS
from ...tensor.stored import SCHEME, SUFFIXES, as_tensors
from ...tensor.subclass import QuantizedTensor, parts_of
from ..conversions import build
from ..files import Files
from ..producer import LayerFormat, Method
from ..settings import Settings

METHOD = "layered_mm"
FORMAT_VERSION = 1  # of the config
# 2 adds `weights` and `experts`; 3 adds `save`, `calibration`, each weight's scheme, `high_codes` and `sub_scale`.
TABLE_VERSIONS = (1, 2, 3)
# transformers lists a tensor that it doesn't expect, which is how a reader without this package learns of it.
NOTICE = "this checkpoint is quantized: `import torch_layered_mm` before loading it"
PRODUCER = None  # the table says how it is quantized, and not the config


class Table(NamedTuple):
    method: Method
    layers: dict[str, dict[str, Any]]  # each `Linear`'s entry, with its options
    fused: list[str]
    weights: dict[str, dict[str, Any]]  # the entry of each other quantized tensor, by its own name
    experts: dict[str, dict[str, Any]]  # the options of each module of experts that has any
    calibration: dict[str, dict[str, Any]]  # what each module carries of that, as `calibration.py` writes it


def write(weight: QuantizedTensor) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """A weight's tensors by their suffixes, and its entry in the table."""
    entry = {"scheme": str(weight.scheme), "dim": weight.k_dim, "parts": list(parts_of(weight).tensors)}
    return as_tensors(weight), entry


def write_table(**sections: Any) -> dict[str, str]:
    """`save` tells the shards of one save from another's."""
    return {METHOD: json.dumps({"format_version": TABLE_VERSIONS[-1], "save": uuid.uuid4().hex, **sections})}


def read_table(files: Files) -> Table:
    where = f"{files.where()}: metadata {METHOD}"
    if len({metadata.get(METHOD) for metadata in files.metadata_by_file.values()}) > 1:
        raise InvalidInputError(f"{files.where()} holds shards of different saves; expected those of one")
    try:
        # A dense model that shares its config object with a quantized one is saved without a table.
        table = Settings(json.loads(files.metadata.get(METHOD, '{"format_version": 1}')), where)
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"{where} can't be read ({error}); expected a JSON object") from None
    table.choice("format_version", *TABLE_VERSIONS)
    layers, weights, *rest = (table.child(key, {}) for key in ("layers", "weights", "experts", "calibration"))

    def format_of(*names: str, kind: str = "") -> LayerFormat:
        layer = (weights if names[0] in weights.values else layers).child(names[0])
        scheme, dim = layer.get("scheme", lambda text: isinstance(text, str), "a scheme"), layer.choice("dim", -1, -2)
        parts = layer.get("parts", _is_part_list, f"a list of {', '.join(PARTS)}")

        def convert(*tensors: Tensor, dtype: torch.dtype) -> QuantizedTensor:
            named: dict[str, Any] = dict(zip(parts, tensors[:-1], strict=True))
            return build(scheme, dtype, dim, **named | {"codes": named["codes"].squeeze(0)})

        return LayerFormat(convert, tuple(SUFFIXES[part] for part in parts), (SCHEME,))

    def entries(group: Settings) -> dict[str, dict[str, Any]]:
        return {name: group.child(name).values for name in group.values}

    return Table(Method(format_of), entries(layers), table.names("fused"), entries(weights), *map(entries, rest))


def _is_part_list(parts: Any) -> bool:
    return isinstance(parts, list) and "codes" in parts and parts == [part for part in PARTS if part in parts]
