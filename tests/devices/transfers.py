"""Recording the transfers between the host and a device, which is CUDA or the simulated one."""

import sys
import threading
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.devices.simulation import INDEXING_OPERATORS

aten = torch.ops.aten
READ, UPLOAD, ASYNC_UPLOAD = "read", "upload", "non-blocking upload"
_READING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# On CUDA, these read a status code or validate their input.
_CHECKED_OPERATORS = {aten._linalg_check_errors, aten._linalg_eigh, aten._linalg_svd}


class Transfer(NamedTuple):
    """A `READ` and an `UPLOAD` wait for the device. `caller` is the innermost function outside torch."""

    kind: str
    operator: str
    caller: str


def _is_on_device(value):
    return isinstance(value, torch.Tensor) and value.device.type not in ("cpu", "meta")


def _classify_copy(source, target, non_blocking):
    if _is_on_device(source) == _is_on_device(target) or not source.numel():
        return []
    return [READ if _is_on_device(source) else ASYNC_UPLOAD if non_blocking else UPLOAD]


def _classify_operator(operator, args, kwargs, result):
    """Return the kind of each transfer that an operator makes on CUDA."""
    packet = operator.overloadpacket
    if packet is aten._to_copy:
        return _classify_copy(args[0], result, kwargs.get("non_blocking"))
    if packet is aten.copy_:
        return _classify_copy(args[1], args[0], args[2:] == (True,))
    if not args or not _is_on_device(args[0]):
        return []
    if packet is aten.lift_fresh:  # The result of `torch.tensor`, or a list of indices.
        return [UPLOAD] if result.numel() else []
    if packet in INDEXING_OPERATORS:
        indices = [index for index in args[1] if index is not None]
        masks = [index for index in indices if index.dtype == torch.bool and _is_on_device(index)]
        if packet is not aten.index and len(indices) == len(masks) == args[2].numel() == 1:
            return []  # This is `masked_fill_`.
        return [READ] * len(masks) + [UPLOAD for index in indices if not _is_on_device(index)]
    if packet is aten.repeat_interleave and kwargs.get("output_size") is not None:
        return []
    return [READ] if packet in _CHECKED_OPERATORS or _READING_TAGS.intersection(operator.tags) else []


def _find_caller():
    frame = sys._getframe()
    while (module := frame.f_globals.get("__name__", "")).partition(".")[0] == "torch" or module in (
        __name__,
        "tests.devices.simulation",
    ):
        frame = frame.f_back
    return f"{module}.{frame.f_code.co_name}:{frame.f_lineno}"


class _TransferMode(TorchDispatchMode):
    def __init__(self, transfers):
        super().__init__()
        self.transfers = transfers

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled():  # Operators such as `to` and `item` are not yet decomposed.
            with self:
                if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = operator(*args, **kwargs)
        for kind in _classify_operator(operator, args, kwargs, result):
            self.transfers.append(Transfer(kind, operator.__name__, _find_caller()))
        return result


@contextmanager
def record_transfers():
    """Yield a list that receives each `Transfer` of this thread, and of the threads that start in the context."""
    transfers, run_thread = [], threading.Thread.run

    def run_recorded_thread(thread):
        with _TransferMode(transfers):
            run_thread(thread)

    with patch.object(threading.Thread, "run", run_recorded_thread), _TransferMode(transfers):
        yield transfers
