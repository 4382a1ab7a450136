"""Communication between ranks. All ranks receive the same statistics, so they make the same decisions."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, distributed
from torch.distributed.tensor import DTensor, distribute_tensor

_IS_LOCAL = ContextVar("is_local", default=False)


@contextmanager
def run_locally() -> Iterator[None]:
    """Inside the block, this process neither waits for other ranks nor sends them anything."""
    token = _IS_LOCAL.set(True)
    try:
        yield
    finally:
        _IS_LOCAL.reset(token)


def get_world_size() -> int:
    """Return the number of ranks, which is 1 inside `run_locally`."""
    is_distributed = distributed.is_available() and distributed.is_initialized() and not _IS_LOCAL.get()
    return distributed.get_world_size() if is_distributed else 1


def gather_rows(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Concatenate each tensor over all ranks along its first axis, whose length may differ between ranks."""
    if (world_size := get_world_size()) == 1:
        return list(tensors)

    def gather_tensor(tensor: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(tensor) for _ in range(world_size)]
        distributed.all_gather(parts, tensor.contiguous())
        return parts

    own_lengths = torch.tensor([len(tensor) for tensor in tensors], device=tensors[0].device)
    results = []
    for tensor, lengths in zip(tensors, torch.stack(gather_tensor(own_lengths), dim=1).tolist(), strict=True):
        if max(lengths) and all(tensor.shape[1:]):
            parts = gather_tensor(torch.cat([tensor, tensor.new_zeros(max(lengths) - len(tensor), *tensor.shape[1:])]))
            results.append(torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)]))
        else:
            results.append(tensor.new_zeros(sum(lengths), *tensor.shape[1:]))
    return results


def broadcast_object[Item](item: Item) -> Item:
    """Return the first rank's `item`."""
    items = [item]
    if get_world_size() > 1:
        distributed.broadcast_object_list(items, src=0)
    return items[0]


def gather_full_tensor(tensor: Tensor) -> Tensor:
    """Return the full tensor, which FSDP2 may have sharded. Every rank must make the call."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def distribute_like(value: Tensor, reference: Tensor) -> Tensor:
    """Return the full tensor `value` with the dtype, the device and the sharding of `reference`."""
    value = value.detach().to(device=reference.device, dtype=reference.dtype).contiguous()
    if isinstance(reference, DTensor):
        return distribute_tensor(value, reference.device_mesh, reference.placements, src_data_rank=None)
    return value
