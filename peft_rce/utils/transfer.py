"""Reading tensors back to the host. Each read waits for the device, so several tensors share one."""

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

_HOST_TYPES = {torch.int64: numpy.int64, torch.int32: numpy.int32, torch.float32: numpy.float32}


def read_tensors(*tensors: Tensor) -> list[NDArray]:
    """Return int64, int32 and float32 tensors of one device as arrays, with a single device-to-host transfer."""
    words = [tensor.detach().flatten().contiguous().view(torch.int32) for tensor in tensors if tensor.numel()]
    content = numpy.array(torch.cat(words).tolist() if words else [], dtype=numpy.int32)
    ends = numpy.cumsum([tensor.numel() * tensor.element_size() // 4 for tensor in tensors])
    return [
        part.copy().view(_HOST_TYPES[tensor.dtype]).reshape(tuple(tensor.shape))
        for tensor, part in zip(tensors, numpy.split(content, ends[:-1]), strict=True)
    ]
