"""The header of a GGUF file, through the `gguf` package."""

import struct
from pathlib import Path
from typing import Any

from gguf import GGUFReader, GGUFValueType, ReaderField

from ...errors import InvalidInputError

_LENGTH = struct.Struct("=Q")


class Header(GGUFReader):
    """`GGUFReader` makes NumPy arrays for each item of a list, which takes ten seconds for a vocabulary.

    This takes a list whole. Should the package rename the method, its own would serve, with the same results.
    """

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[GGUFValueType]]:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data, at = self.data.data, orig_offs + 12
        kind, count = struct.unpack_from("=IQ", data, orig_offs)
        if self.byte_order != "I":
            raise ValueError("it has the other byte order")
        if count > len(data) - at:
            raise ValueError(f"a list of {count} items can't fit")
        items: list[Any] = []
        if kind == GGUFValueType.STRING:
            for _ in range(count):
                start, at = at + 8, at + 8 + _LENGTH.unpack_from(data, at)[0]
                items.append(bytes(data[start:at]))
        else:
            items.append(self._get(at, self.gguf_scalar_to_np[kind], count))
            at += items[0].nbytes
        return at - orig_offs, items, [*range(len(items))], [GGUFValueType.ARRAY, GGUFValueType(kind)]


def read_header(path: Path) -> tuple[dict[str, Any], Header]:
    """The metadata, and the reader with its table of tensors."""
    try:
        header = Header(path)
        metadata = {key: _value(field) for key, field in header.fields.items() if not key.startswith("GGUF.")}
    except (OSError, ValueError, IndexError, KeyError, OverflowError, struct.error) as error:
        raise InvalidInputError(
            f"{path} is truncated or damaged, or has a type that the gguf package doesn't know: {error}"
        ) from None
    if header.byte_order != "I":
        raise InvalidInputError(f"{path} has the other byte order; expected this machine's")
    return metadata, header


def _value(field: ReaderField) -> Any:
    """The strings of a list stay bytes, since a token need not be UTF-8."""
    if field.types == [GGUFValueType.ARRAY, GGUFValueType.STRING]:
        return [bytes(field.parts[at]) for at in field.data]
    return field.contents()
