"""What the mechanisms that only some cards and problems have need."""

from ...call.algorithms import HOST_TMA
from ...call.strategy import Strategy
from ...errors import InvalidConfigError, LineSizeError, UnavailableError
from ...problem.problem import ALIGNMENT
from ..target import compiler_faults
from .refusal import Refusal
from .selection import Selection


def check_knobs(selection: Selection, forced: Strategy) -> None:
    algorithm, device, problem = selection.algorithm, selection.device, selection.problem
    can = device.capabilities
    needs = {
        "x_warp_split": (selection.warp_split > 1, can.has_batched_dot),
        "x_dependent_launch": (selection.dependent_launch, can.has_dependent_launch),
        "x_tma_store": (selection.tma_store, can.has_descriptors),
        "x_scaling=native": (forced.x_scaling == "native", can.has_scaled_dot),
    }
    for knob, (is_used, is_there) in needs.items():
        if is_used and not is_there:
            raise Refusal(UnavailableError, f"{device.name} lacks what {knob} needs; leave it out")

    if selection.warp_split > 1:
        is_plain = algorithm.tile.is_matrix and not algorithm.reader.has_descriptors and not selection.dtypes.is_scaled
        if not is_plain or selection.dtypes.lhs.itemsize > 2:
            raise Refusal(InvalidConfigError, "x_warp_split is for 8- and 16-bit dots read by pointers; leave it out")
        if selection.operands[0].rows < 16 or selection.operands[1].rows < 8:
            raise Refusal(InvalidConfigError, "x_warp_split needs a tile of 16 x 8 or more; use a larger block")
    if forced.x_scaling == "native":
        if not selection.dtypes.is_scaled:
            raise Refusal(
                InvalidConfigError, "x_scaling=native is for mxfp4, mxfp8 or nvfp4 on both sides; leave it out"
            )
        if compiler_faults.SCALED_DOT.applies(device):
            raise Refusal(UnavailableError, f"{compiler_faults.SCALED_DOT}; use x_scaling=operand")
    if selection.dtypes.is_scaled and (
        selection.block[:2] not in ((128, 128), (128, 256)) or algorithm.reader.is_specialized
    ):
        raise Refusal(
            InvalidConfigError, "x_scaling=native needs a block of 128x128 or 128x256, and no specialized warps"
        )
    if selection.tma_store:
        if algorithm.reader != HOST_TMA or not selection.has_epilogue or problem.batch:
            raise Refusal(InvalidConfigError, "x_tma_store is for tma, with no split_k and no batches; leave it out")
        widths = problem.shape("out")[-1], selection.block[1] // problem.sums_per_output
        if any(width * problem.out.dtype.itemsize % ALIGNMENT for width in widths):
            raise Refusal(LineSizeError, f"x_tma_store needs output rows of whole {ALIGNMENT} bytes; leave it out")
