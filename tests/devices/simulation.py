"""A second device whose tensors are stored on the CPU, and which rejects the operations that CUDA rejects.

Its device type is `lazy`, for which torch has a device guard but no kernels until a backend is initialized. That
backend is not used. Autocast has no effect on this device, and neither `torch.compile` nor safetensors supports it.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing

aten = torch.ops.aten
SIMULATED, HOST = torch.device("lazy", 0), torch.device("cpu")
INDEXING_OPERATORS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_SCALAR_OPERATORS = {aten.fill_, aten.masked_fill_, aten.index_fill, aten.index_fill_, aten.floor_divide}
_MATRIX_PRODUCTS = {aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.mv, aten.dot}
_FACTORIES = (
    "arange arange.start arange.start_step empty.memory_format empty_strided eye eye.m full linspace ones rand "
    "rand.generator randint randint.generator randint.low randint.low_generator randn randn.generator randperm "
    "randperm.generator scalar_tensor tril_indices triu_indices zeros _efficientzerotensor"
)


class SimulatedTensor(torch.Tensor):
    """A tensor on `SIMULATED`, whose values are those of the CPU tensor `content`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, content):
        is_normal_view = torch.is_inference_mode_enabled() and not content.is_inference()
        with torch.inference_mode(False) if is_normal_view else nullcontext():
            tensor = torch.Tensor._make_wrapper_subclass(
                cls, content.shape, content.stride(), content.storage_offset(), dtype=content.dtype, device=SIMULATED
            )
        tensor.content = content
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _run_operator(operator, *args, **kwargs or {})

    @property
    def data(self):
        return torch.Tensor.data.__get__(self)

    @data.setter
    def data(self, value):
        torch.Tensor.data.__set__(self, value)
        self.content = value.content

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert a {SIMULATED} tensor to numpy")
        return self.cpu().numpy(force=True)

    def __repr__(self):
        return f"SimulatedTensor({self.content})"


class SimulatedGenerator(torch.Generator):
    """Replaces `torch.Generator`, which cannot be created for `SIMULATED`."""

    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.is_simulated = torch.device(device).type == SIMULATED.type
        return generator


def _unwrap_tensors(value, host_tensors):
    if isinstance(value, SimulatedTensor):
        return value.content
    if isinstance(value, (list, tuple)):
        return [_unwrap_tensors(item, host_tensors) for item in value]
    if isinstance(value, torch.Tensor):
        host_tensors.append(value)
    return value


def _wrap_tensors(value):
    if isinstance(value, (list, tuple)):
        return type(value)(map(_wrap_tensors, value))
    return SimulatedTensor(value) if isinstance(value, torch.Tensor) else value


@cache
def _is_composite(operator):
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd")


def _accepts_host_tensor(operator, args, tensor):
    """CUDA accepts CPU tensors as the operands of a copy, as indices, and as scalars that are only read."""
    packet = operator.overloadpacket
    if packet in (aten.copy_, aten._to_copy):
        return True
    if packet in INDEXING_OPERATORS:
        return tensor is not args[0] and (tensor.ndim == 0 or any(tensor is index for index in args[1]))
    accepts_scalars = torch.Tag.pointwise in operator.tags or packet in _SCALAR_OPERATORS
    return tensor.ndim == 0 and accepts_scalars and not (operator._schema.is_mutable and tensor is args[0])


def _run_operator(operator, *args, **kwargs):
    if torch.is_inference_mode_enabled() and _is_composite(operator):
        return operator.decompose(*args, **kwargs)
    host_tensors, device = [], kwargs.get("device")
    host_args = _unwrap_tensors(args, host_tensors)
    host_kwargs = {name: _unwrap_tensors(value, host_tensors) for name, value in kwargs.items()}
    if not all(_accepts_host_tensor(operator, args, tensor) for tensor in host_tensors):
        raise RuntimeError(f"{operator} expected all tensors on the same device, but found {SIMULATED} and cpu")
    if (generator := kwargs.get("generator")) is not None and not getattr(generator, "is_simulated", False):
        raise RuntimeError(f"{operator} expected a generator on {SIMULATED}, but found cpu")
    if operator.overloadpacket in _MATRIX_PRODUCTS and not args[0].is_floating_point():
        raise RuntimeError(f"{operator} is not implemented for {args[0].dtype} on {SIMULATED}")
    if device is not None and device.type == SIMULATED.type:
        host_kwargs["device"] = HOST
    with torch._C.DisableTorchFunction():
        result = operator(*host_args, **host_kwargs)
    if device is not None and device.type != SIMULATED.type:
        return result
    if torch.Tag.inplace_view in operator.tags:
        return return_and_correct_aliasing(operator, args, kwargs, _wrap_tensors(result))
    return args[0] if host_args and result is host_args[0] else _wrap_tensors(result)


def _copy_tensor(source, target, non_blocking=False):
    """`torch.tensor` disables `__torch_dispatch__` while it moves its result."""
    return _run_operator(aten.copy_.default, target, source)


def _redirect_autocast(function, index):
    """torch has no autocast state for `SIMULATED`, so that of the unused type `xla` stands in."""

    def call_function(*args, **kwargs):
        if kwargs.get("device_type") == SIMULATED.type:
            kwargs["device_type"] = "xla"
        elif args[index : index + 1] == (SIMULATED.type,):
            args = (*args[:index], "xla", *args[index + 1 :])
        return function(*args, **kwargs)

    return call_function


@contextmanager
def simulate_device():
    """Yield `SIMULATED`, which all threads can use until the context exits."""
    device_module = SimpleNamespace(
        __name__="torch.lazy",
        device=lambda device: nullcontext(),
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
    )
    with ExitStack() as stack:
        library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        for name in _FACTORIES.split():
            packet, _, overload = name.partition(".")
            library.impl(name, partial(_run_operator, getattr(getattr(aten, packet), overload or "default")), "Lazy")
        library.impl("_copy_from", _copy_tensor, "Lazy")
        for owner, name, index in (
            (torch.autocast, "__init__", 1),
            (torch, "is_autocast_enabled", 0),
            (torch, "get_autocast_dtype", 0),
        ):
            stack.enter_context(patch.object(owner, name, _redirect_autocast(getattr(owner, name), index)))
        stack.enter_context(patch.object(torch, SIMULATED.type, device_module, create=True))
        stack.enter_context(patch.object(torch, "Generator", SimulatedGenerator))
        # Autograd has no worker thread for this device.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        yield SIMULATED
