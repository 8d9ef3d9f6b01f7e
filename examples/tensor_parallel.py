"""A quantized MLP split over several ranks, with trainable biases.

    torchrun --standalone --nproc-per-node 2 examples/tensor_parallel.py

It takes a GPU for each rank if there are enough, and otherwise runs on the CPU.
"""

import copy
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import torch_layered_mm as lmm


def main() -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = "cuda" if on_gpus else "cpu"
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpus else "gloo")
    ranks = dist.get_world_size()

    torch.manual_seed(0)  # every rank must see the same input
    hidden = 512 * ranks  # each rank's share of the second layer's K is whole groups of 128
    model = nn.Sequential(nn.Linear(256, hidden), nn.GELU(), nn.Linear(hidden, 256)).to(device)
    lmm.quantize_model(model, "int4-g128")
    unsplit = copy.deepcopy(model)
    parallelize_module(model, init_device_mesh(device, (ranks,)), {"0": ColwiseParallel(), "2": RowwiseParallel()})

    x = torch.randn(8, 256, device=device)
    out = model(x)
    out.square().mean().backward()
    torch.testing.assert_close(out, unsplit(x))
    if dist.get_rank() == 0:
        own, whole = model[0].weight.to_local().nbytes, unsplit[0].weight.nbytes
        print(f"{ranks} ranks match the unsplit model; this one holds {own} of the first layer's {whole} bytes")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
