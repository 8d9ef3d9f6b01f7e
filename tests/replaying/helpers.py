import torch
from torch import nn

import torch_layered_mm as lmm


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def tapes_of(module):
    return vars(module)["__getstate__"].replayer.tapes


@torch.no_grad()
def warmed(module, *args):
    """The handle of a module that has just replayed this call."""
    module(*args)  # a first call may leave something to remember
    handle = lmm.replay(module)
    for _ in range(3):
        module(*args)
    assert handle.replayed == 1, handle
    return handle
