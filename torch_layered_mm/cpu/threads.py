"""Whether a kernel may use PyTorch's threads. OpenMP's don't survive a fork, and a child that waits for them hangs."""

import os

import torch

lost = False
_in_use = False


def _before_fork() -> None:
    global _in_use
    _in_use = torch.get_num_threads() > 1


def _in_child() -> None:
    global lost
    lost |= _in_use


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
