"""One named adapter as a module, so that its library is part of the model's state dict.

The library changes size as it grows, which DDP, FSDP and `model.to(dtype)` would all mishandle in buffers. It is
therefore serialized to tensors only when a state dict is requested.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ..concepts.deserialization import deserialize_library, read_tensor
from ..concepts.format_1 import create_random_library
from ..concepts.library import Library
from ..concepts.saved_sizes import list_saved_tensors
from ..concepts.serialization import (
    MANIFEST,
    TENSOR_NAMES,
    AdapterError,
    Fingerprint,
    SavedLibrary,
    check_base,
    serialize_library,
)
from ..evolution.candidate import CandidateParameters, Weights
from ..evolution.engine import EvolutionEngine
from ..sharing.files import LIBRARY_MARKER
from ..utils.distributed import broadcast_object, gather_full_tensor
from .config import RCEConfig
from .trace import Trace

_BINDINGS: "weakref.WeakSet[OptimizerBinding]" = weakref.WeakSet()


class OptimizerBinding:
    """Binds an engine to the optimizer that last stepped it. A different optimizer starts a new run."""

    def __init__(self, engine: EvolutionEngine) -> None:
        self.engine = engine
        self.optimizer: weakref.ref[Optimizer] | None = None
        self.is_stepping = False
        self.has_unrecorded_step = False
        self.weights_before_step: Weights | None = None
        _BINDINGS.add(self)

    def __reduce__(self) -> tuple[object, ...]:
        """A copy is registered too, and is bound to no optimizer."""
        return OptimizerBinding, (self.engine,)

    def is_bound_to(self, optimizer: Optimizer) -> bool:
        return self.optimizer is not None and self.optimizer() is optimizer

    def bind_optimizer(self, optimizer: Optimizer) -> None:
        self.optimizer = weakref.ref(optimizer)

    @contextmanager
    def preserve_optimizer(self) -> Iterator[None]:
        """Restore the binding after a block that uses its own optimizer, so that an interrupted run continues."""
        with self.engine.isolate_thread():
            previous = self.optimizer
            try:
                yield
            finally:
                self.optimizer = previous


def get_bindings() -> list[OptimizerBinding]:
    """Return the bindings of all adapters in the process."""
    return list(_BINDINGS)


class Adapter(nn.Module):
    """An adapter's engine and its settings in one model.

    Attributes:
        scalings: By concept id, the factors of `Concepts.scale`.
        traces: The open blocks of `Concepts.trace`.
        trains_lower_layers: Whether this run trains weights below the router, and has been warned of it.
    """

    def __init__(self, config: RCEConfig, parameters: CandidateParameters, fingerprint: Fingerprint) -> None:
        super().__init__()
        self.config, self.fingerprint, self.layout = config, fingerprint, parameters.layout
        self.scalings: dict[str, float] = {}
        self.traces: list[Trace] = []
        self.trains_lower_layers = False
        library = Library(self.layout) if config.init_weights else create_random_library(self.layout, config.seed)
        self._engine = EvolutionEngine(parameters, library)
        self.binding = OptimizerBinding(self._engine)
        self._placeholders: list[str] = []
        if config.saved_sizes is not None:
            self._register_placeholders(config.saved_sizes)

    @property
    def engine(self) -> EvolutionEngine:
        """The engine, after loading any tensors that transformers' loader has put into the placeholders."""
        if self._placeholders:
            self._load_placeholders()
        return self._engine

    def validate_tensors(self, tensors: Mapping[str, Tensor]) -> tuple[Library, dict[str, Tensor]]:
        """Return the library and the shared weights in saved tensors, or raise `AdapterError`. Nothing is changed."""
        library, fingerprint, shared = deserialize_library(tensors)
        if mismatch := self.layout.describe_mismatch(library.layout):
            raise AdapterError(f"the library is incompatible with this adapter: {mismatch}")
        if self.config.check_base:
            check_base(fingerprint, self.fingerprint)
        if len(library) > self.config.max_concepts:
            raise AdapterError(
                f"the library has {len(library)} concepts, and max_concepts is {self.config.max_concepts}"
            )
        expected = self._get_shared_weights().items()
        return library, {name: read_tensor(shared, name, weight.shape, torch.float32) for name, weight in expected}

    def get_saved_library(self) -> SavedLibrary:
        """Return everything that is saved. Under FSDP, all ranks must call this."""
        shared = {name: gather_full_tensor(weight.detach()) for name, weight in self._get_shared_weights().items()}
        return SavedLibrary(self.engine.library, self.fingerprint, shared)

    def _get_shared_weights(self) -> dict[str, Tensor]:
        return self._engine.parameters.get_shared_weights()

    def _load_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        library, shared = self.validate_tensors(tensors)
        self.remove_placeholders()
        self._engine.set_library(library)
        self._engine.run = None
        self._engine.parameters.assign_weights(self._engine.parameters.create_initial_weights() | shared)

    # transformers' own loader skips every hook, and fills only buffers that already exist in the right shapes.

    def _register_placeholders(self, sizes: dict[str, Any]) -> None:
        tensors = list_saved_tensors(sizes, self.layout, self._get_shared_weights())
        self._placeholders = list(tensors)
        for name, (dtype, *shape) in tensors.items():
            self.register_buffer(name, torch.zeros((), dtype=getattr(torch, dtype)).expand(shape))

    def _get_loaded_buffers(self) -> dict[str, Tensor]:
        """A placeholder is expanded from a scalar, so it has no strides."""
        return {name: buffer for name, buffer in self.named_buffers() if any(buffer.stride()) or buffer.numel() == 1}

    def _has_loaded_manifest(self) -> bool:
        return bool(self.get_buffer(MANIFEST).any())

    def _load_placeholders(self) -> None:
        if self._has_loaded_manifest():
            self._load_tensors(self._get_loaded_buffers())
        elif self.config.inference_mode or any(b.numel() > 1 for b in self._get_loaded_buffers().values()):
            # A loader has run, so the config is not a template for a new adapter.
            raise AdapterError(f"the adapter's config describes a saved library, but no tensor {MANIFEST!r} was loaded")
        else:
            self.remove_placeholders()

    def remove_placeholders(self) -> None:
        """Delete the buffers that exist only for transformers' loader."""
        while self._placeholders:
            delattr(self, self._placeholders.pop())

    # FSDP's checkpoints send from rank to rank only what is listed as a buffer, and look up each key as an attribute.

    def _list_tensor_names(self) -> list[str]:
        shared = list(self._get_shared_weights())
        return [*TENSOR_NAMES, *shared, *(f"previous_{name}" for name in shared)]

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        if self._placeholders or not isinstance(self._engine.parameters.reference_parameter, DTensor):
            return super().named_buffers(prefix, recurse, remove_duplicate)
        return ((name, torch.zeros(())) for name in self._list_tensor_names())

    def __getattr__(self, name: str) -> Tensor | nn.Module:
        if "_engine" not in vars(self) or vars(self).get("_placeholders") or name not in self._list_tensor_names():
            return super().__getattr__(name)
        # One checkpoint makes hundreds of these lookups, and reads only the dtype.
        library = self._engine.library
        if "saved_dtypes" not in library.cache:
            tensors = serialize_library(SavedLibrary(library, self.fingerprint, {}))
            library.cache["saved_dtypes"] = {key: tensor.dtype for key, tensor in tensors.items()}
        dtypes = cast(dict[str, torch.dtype], library.cache["saved_dtypes"])
        return self._get_shared_weights().get(name, torch.zeros((), dtype=dtypes.get(name)))

    # torch's hooks

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Ignore `to` and its variants, which would round the library."""
        return self

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        reference = self._engine.parameters.reference_parameter
        if isinstance(reference, DTensor) and reference.is_meta:
            # FSDP is about to fill every rank from the first, and needs a manifest of the same size on all.
            self.fingerprint.update(broadcast_object(self.fingerprint))
        if self._placeholders and not self._has_loaded_manifest():
            tensors = dict(self.named_buffers())
            # The loader would report the candidate's parameters, which are never saved, as missing.
            for name, _ in self._engine.parameters.named_parameters():
                destination.pop(prefix.replace(LIBRARY_MARKER, ".rce_candidate.") + name, None)
        else:
            tensors = serialize_library(self.get_saved_library())
        destination.update({prefix + name: tensor for name, tensor in tensors.items()})

    def _load_from_state_dict(
        self, state: dict[str, Tensor], prefix: str, metadata: object, strict: bool, missing: list[str], *_: object
    ) -> None:
        tensors = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        # What `named_buffers` listed and the checkpoint lacks arrives as a scalar.
        if tensors := {name: tensor for name, tensor in tensors.items() if tensor.ndim}:
            self._load_tensors(tensors)
        elif strict:
            missing.append(prefix + MANIFEST)
