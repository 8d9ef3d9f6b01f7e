"""A 2-D convolution by implicit im2col: the matrix of patches is read on the fly, and never exists in memory."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import torch_layered_mm as lmm


@triton.jit
def read_patches(args: tl.tuple, batch: tl.tensor, pixels: tl.tensor, ks: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Row `pixel` holds the window around that pixel, channel by channel, with zeros beyond the image."""
    images, channels, height, width, size = args
    y = pixels // width + ks // size % size - size // 2
    x = pixels % width + ks % size - size // 2
    inside = mask & (y >= 0) & (y < height) & (x >= 0) & (x < width)
    return tl.load(images + ((batch * channels + ks // (size * size)) * height + y) * width + x, mask=inside, other=0)


@triton.jit
def read_filters(args: tl.tuple, batch: tl.tensor, rows: tl.tensor, ks: tl.tensor, mask: tl.tensor) -> tl.tensor:
    filters, k = args
    return tl.load(filters + rows * k + ks, mask=mask, other=0)


@triton.jit
def write_planes(
    args: tl.tuple, batch: tl.tensor, pixels: tl.tensor, planes: tl.tensor, mask: tl.tensor, values: tl.tensor
) -> None:
    out, count, area = args
    tl.store(out + (batch * count + planes) * area + pixels, values, mask=mask)


def conv2d(images: torch.Tensor, filters: torch.Tensor, strategy: str | None = None) -> torch.Tensor:
    """For contiguous (B, C, H, W) images and (N, C, S, S) filters of odd size, with "same" padding."""
    (batches, channels, height, width), (count, _, size, _) = images.shape, filters.shape
    out, k = images.new_empty(batches, count, height, width), channels * size * size
    lmm.launch_kernel_virtual(
        lmm.VirtualInput(read_patches, (images, channels, height, width, size), images.dtype),
        lmm.VirtualInput(read_filters, (filters, k), filters.dtype, line_size=8 if k % 8 == 0 else 1),
        lmm.VirtualOutput(write_planes, (out, count, height * width)),
        m=height * width, n=count, k=k, batches=batches, strategy=strategy,
    )  # fmt: skip
    return out


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    images, filters = torch.randn(2, 8, 12, 12, device=device), torch.randn(16, 8, 3, 3, device=device)
    with lmm.backend("auto" if device == "cuda" else "interpreter"):
        error = conv2d(images, filters) - F.conv2d(images.double(), filters.double(), padding="same")
    print(f"largest error against float64: {error.abs().max():.1e}")
