"""What users do around the operator: explain a plan, warm up, tune, and launch on their own Triton functions."""

from .explaining import explain
from .tuner import tune
from .virtual import VirtualInput, VirtualOutput, launch_kernel_virtual
from .warming import warmup

__all__ = ["VirtualInput", "VirtualOutput", "explain", "launch_kernel_virtual", "tune", "warmup"]
