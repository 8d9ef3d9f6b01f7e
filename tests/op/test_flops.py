import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.op.cases import CASES, MM, as_function, make, reference, values


def count(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


@pytest.mark.parametrize("name", CASES)
def test_two_for_each_term_of_the_product(name):
    call = make(name)
    lhs, rhs = (
        values(s, call[s], *(call.get(f"{s}_{p}") for p in ("scale", "zero", "scheme"))) for s in ("lhs", "rhs")
    )
    assert count(lambda: MM(**call)) == 2 * (lhs @ rhs).numel() * lhs.shape[-1]


@pytest.mark.parametrize(("name", "wanted"), [("plain", ["lhs", "rhs"]), ("uint4_words", ["lhs", "rhs_scale"])])
def test_training_counts_as_pytorchs_own(name, wanted):
    (ours, leaves), (plain, twins) = (as_function(op, make(name), wanted) for op in (MM, reference))
    assert count(lambda: ours(*leaves).sum().backward()) == count(lambda: plain(*twins).sum().backward()) > 0


def test_the_profiler_names_both_passes():
    function, leaves = as_function(MM, make("plain"), ["lhs"])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*leaves).sum().backward()
    counts = {event.key: event.count for event in profile.key_averages()}
    assert counts["layered::mm"] == 2
    assert counts["LayeredMmBackward"] == 1
