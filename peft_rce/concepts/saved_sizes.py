"""`RCEConfig.saved_sizes`, which has the dtype and the shape of each tensor, or in format 1 three counts."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .format_1 import MAX_COVARIANCE_RANK
from .library import Layout
from .serialization import MANIFEST, MAX_MANIFEST_BYTES

_DTYPES = ("uint8", "int64", "float16", "bfloat16", "float32")


def describe_tensors(tensors: Mapping[str, Tensor]) -> dict[str, object]:
    """Return `RCEConfig.saved_sizes` for the tensors of a library: the dtype and the shape of each."""
    return {"tensors": {name: [str(t.dtype).removeprefix("torch."), *t.shape] for name, t in tensors.items()}}


def check_saved_sizes(sizes: dict[str, Any], max_concepts: int) -> None:
    """Raise `ValueError` if `sizes` is malformed or exceeds a limit."""
    if isinstance(tensors := sizes.get("tensors"), dict) and MANIFEST in tensors:
        for name, entry in tensors.items():
            has_shape = isinstance(entry, list) and len(entry) > 1 and name.isidentifier() and entry[0] in _DTYPES
            if not has_shape or not all(type(size) is int and 0 < size <= MAX_MANIFEST_BYTES for size in entry[1:]):
                raise ValueError(f"`saved_sizes` must have a dtype and a shape for {name!r}, but got {entry!r}")
        return
    limits = {"concepts": max_concepts, "directions": MAX_COVARIANCE_RANK, "manifest": MAX_MANIFEST_BYTES}
    for name, limit in limits.items():
        if not isinstance(size := sizes.get(name), int) or not 0 <= size <= limit:
            raise ValueError(f"`saved_sizes[{name!r}]` must be an integer from 0 to {limit}, but got {size!r}")


def list_saved_tensors(sizes: dict[str, Any], layout: Layout, shared: Mapping[str, Tensor]) -> dict[str, list[Any]]:
    """Return, by name, the dtype and the shape of each tensor in a file that also has the weights `shared`."""
    if tensors := sizes.get("tensors"):
        return tensors
    count, directions = sizes["concepts"], sizes["directions"]
    shapes = {name: (count, *shape) for name, shape in layout.get_view_shapes().items()} if count else {}
    if directions:
        shapes |= {"factor": (directions, layout.view_size), "variance": (layout.view_size,)}
    shapes |= {name: tuple(weight.shape) for name, weight in shared.items()}
    return {name: ["float32", *shape] for name, shape in shapes.items()} | {MANIFEST: ["uint8", sizes["manifest"]]}
