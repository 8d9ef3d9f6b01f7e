"""The options that only a caller sets: neither `auto` nor the tuner varies them."""

from typing import Any, NamedTuple

from ...call.algorithms import Algorithm
from ...call.strategy import Strategy
from ...errors import InvalidConfigError
from ..target.device import Device
from .refusal import Refusal


class ManualOptions(NamedTuple):
    """Under `Strategy`'s names."""

    partition_buffering: str = "single"
    reader_mode: str = "relaxed"
    partition: int = 1
    multi_row: str | None = None
    plane_dim: int | None = None
    load_specialization: bool | None = None

    @staticmethod
    def of(forced: Strategy) -> "ManualOptions":
        return ManualOptions(
            **{name: value for name, value in forced.options().items() if name in ManualOptions._fields}
        )

    def lasting(self) -> dict[str, Any]:
        """Those that a complete strategy must repeat. Its algorithm and its block say the rest."""
        return {name: getattr(self, name) for name in ("partition_buffering", "reader_mode", "partition")}

    @property
    def prefetches(self) -> bool:
        """Whether the next K step is fetched into registers."""
        return self.partition_buffering == "double"

    @property
    def is_strict(self) -> bool:
        """Whether a step's lines must divide among the threads."""
        return self.reader_mode == "strict"

    def tile_rows(self, m: int, warps: int) -> int | None:
        """How many rows of 16-row tiles each warp takes. `adaptive<n>` takes two if M then still has n blocks."""
        if self.multi_row is None:
            return None
        if self.multi_row.startswith("adaptive"):
            return 2 if m >= int(self.multi_row.removeprefix("adaptive")) * 32 * warps else 1
        return 1 if self.multi_row == "never" else int(self.multi_row.removeprefix("always"))

    def check(self, algorithm: Algorithm, device: Device, forced: Strategy) -> None:
        name, reader = algorithm.name, algorithm.reader
        if self.plane_dim not in (None, device.warp_size):
            raise Refusal(
                InvalidConfigError,
                f"plane_dim={self.plane_dim}, but a warp of {device.name} has {device.warp_size} threads; "
                f"use plane_dim={device.warp_size}",
            )
        if self.multi_row and not algorithm.tile.is_matrix:
            raise Refusal(
                InvalidConfigError, f"multi_row={self.multi_row} is for tensor cores, not {name}; use double_buffering"
            )
        if self.multi_row and forced.block:
            raise Refusal(InvalidConfigError, "multi_row steers the inferred block, and block is forced; give only one")
        if self.load_specialization not in (None, reader.is_specialized):
            raise Refusal(
                InvalidConfigError,
                f"load_specialization={str(self.load_specialization).lower()} contradicts {name}; "
                f"use {'tma' if reader.is_specialized else 'specialized'}",
            )
        if self.prefetches and reader.has_descriptors:
            raise Refusal(InvalidConfigError, f"{name} loads straight to shared memory; use partition_buffering=single")
