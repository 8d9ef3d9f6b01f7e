import pytest
import torch

WIDER = [  # slow where they are modelled
    pytest.param(name, marks=() if torch.cpu.get_capabilities().get(feature) else pytest.mark.slow)
    for name, feature in {"avx512": "avx512_bw", "avx512-vnni": "avx512_vnni", "avx-vnni": "avx_vnni"}.items()
]


@pytest.fixture(params=["avx2", *WIDER, pytest.param("neon", marks=pytest.mark.full)])
def instruction_set(request):
    yield from _running(request.param)


@pytest.fixture
def kernels():
    """The best instruction set that this processor has."""
    yield from _running(None)


def _running(name):
    pytest.importorskip("llvmlite", reason="the CPU kernels need llvmlite")
    from tests.cpu import processors

    name = name or next(iter(processors.HOST.instruction_sets), "avx2")
    if reason := processors.why_not(name):
        pytest.skip(reason)
    torch.manual_seed(0)
    with processors.running(name):
        yield name
