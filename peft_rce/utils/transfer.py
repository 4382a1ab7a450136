"""Transfers between the host and a device. Each read waits for the device, so several tensors share one."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor


@contextmanager
def use_cpu_default() -> Iterator[None]:
    """Undo `torch.set_default_device` in a block or function that creates host tensors without naming a device."""
    with nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"):
        yield


def upload_tensor(values: ArrayLike | Tensor, device: torch.device) -> Tensor:
    """Return `values` as a tensor on `device`, without waiting for the kernels that are queued there."""
    tensor = values if isinstance(values, Tensor) else torch.as_tensor(values, device="cpu")
    # CUDA copies pageable memory before the call returns. MPS may read it after it is freed.
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type != "mps")


def read_tensors(*tensors: Tensor) -> list[NDArray]:
    """Return int64, int32 and float32 tensors of one device as arrays, with a single device-to-host transfer."""
    words = [tensor.detach().flatten().contiguous().view(torch.int32) for tensor in tensors if tensor.numel()]
    content = torch.cat(words).cpu() if words else torch.zeros(0, dtype=torch.int32, device="cpu")
    parts = content.split([tensor.numel() * tensor.element_size() // 4 for tensor in tensors])
    return [part.clone().view(t.dtype).view(t.shape).numpy() for t, part in zip(tensors, parts, strict=True)]
