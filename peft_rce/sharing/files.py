"""An adapter's files, in a directory or on the Hub, read and written without its base model."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

from peft import PeftConfig, load_peft_weights
from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import save_file
from torch import Tensor

from ..concepts.deserialization import deserialize_library
from ..concepts.library import Library
from ..concepts.saved_sizes import describe_tensors
from ..concepts.serialization import (
    FORMAT_VERSION,
    MANIFEST,
    AdapterError,
    Fingerprint,
    SavedLibrary,
    serialize_library,
)
from ..utils.location import LoadError, Location, Name, Token, find_adapter_weights

LIBRARY_MARKER = ".rce_library."
"""A substring of the key of every tensor of a library."""
TOKENIZER_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "vocab.json",
    "merges.txt",
)


@contextmanager
def raise_as_adapter_error(action: str) -> Iterator[None]:
    """Convert any error to `AdapterError`, since the Hub client, safetensors and torch share no error class."""
    try:
        yield
    except Exception as error:
        raise AdapterError(f"cannot {action}: {error}") from error


class AdapterLocation(Location):
    """The directory or the Hub commit of a saved adapter."""

    @classmethod
    def from_name(
        cls, name: Name, *, revision: str | None = None, subfolder: str | None = None, token: Token = None
    ) -> "AdapterLocation":
        """Return the result of `resolve_name`, pinned to a commit. Raise `LoadError` if it is no adapter."""
        location = cls.resolve_name(name, revision=revision, subfolder=subfolder, token=token)
        if (pinned_location := location.pin_revision(CONFIG_NAME)) is None:
            raise LoadError(f"it has no {PurePosixPath(location.subfolder, CONFIG_NAME)}")
        return pinned_location

    def read_json(self, file_name: str) -> dict[str, Any]:
        """Return the JSON object in a file, or an empty one if the file does not exist."""
        if (path := self.find_file(file_name)) is None:
            return {}
        with raise_as_adapter_error(f"read {file_name}"):
            return dict(json.loads(path.read_text(encoding="utf-8")).items())

    def load_weights(self) -> dict[str, Tensor]:
        path = find_adapter_weights(self)
        with raise_as_adapter_error(f"read {path.name}"):
            return load_peft_weights(str(path.parent), device="cpu")

    @property
    def is_rce(self) -> bool:
        return self.read_json(CONFIG_NAME).get("peft_type") == "RCE"


def select_library_tensors(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the library's tensors in an adapter's file, without their prefix."""
    return {key.rpartition(".")[2]: tensor for key, tensor in weights.items() if LIBRARY_MARKER in key}


@dataclass(frozen=True)
class SavedAdapter:
    """The content of an RCE adapter. The library's tensor names follow `prefix` in the file.

    `shared_weights` belong to no single concept, and `other_weights` are outside the library, under their full names.
    """

    config: PeftConfig
    library: Library
    fingerprint: Fingerprint
    shared_weights: Mapping[str, Tensor]
    prefix: str
    other_weights: Mapping[str, Tensor] = field(default_factory=dict)

    @classmethod
    def from_location(cls, location: AdapterLocation) -> "SavedAdapter":
        """Read and validate the RCE adapter at `location`, or raise `AdapterError`."""
        fields = location.read_json(CONFIG_NAME)
        if not location.is_rce:
            raise AdapterError(f"its type is {fields.get('peft_type')}, and only RCE has concepts")
        with raise_as_adapter_error(f"read {CONFIG_NAME}"):
            config = PeftConfig.from_peft_type(**fields)
        weights = location.load_weights()
        saved = deserialize_library(select_library_tensors(weights))
        prefix = next(key for key in weights if key.endswith(f".{MANIFEST}")).removesuffix(MANIFEST)
        return cls(config, *saved, prefix, {key: t for key, t in weights.items() if LIBRARY_MARKER not in key})

    def require_only_concepts(self) -> None:
        """Raise `AdapterError` if the adapter has weights outside its library."""
        for key in self.other_weights:
            raise AdapterError(f"its concepts depend on {key}, which is saved with them and has no gate")

    def write_files(self, directory: Path) -> None:
        """Write the weights and the config to `directory`, in the current format."""
        tensors = serialize_library(SavedLibrary(self.library, self.fingerprint, self.shared_weights))
        weights = {self.prefix + name: tensor for name, tensor in tensors.items()}
        save_weights({**weights, **self.other_weights}, directory)
        config = replace(self.config, format_version=FORMAT_VERSION, saved_sizes=describe_tensors(tensors))
        # Without a task, PEFT's automatic loader would need the class of the base model, which is not available.
        config.inference_mode, config.task_type = True, "CAUSAL_LM"
        config.save_pretrained(str(directory))


def save_weights(weights: Mapping[str, Tensor], directory: Path) -> None:
    tensors = {key: tensor.detach().cpu().contiguous().clone() for key, tensor in weights.items()}
    save_file(tensors, directory / SAFETENSORS_WEIGHTS_NAME, metadata={"format": "pt"})


def read_adapters(directory: Path) -> dict[str, SavedAdapter]:
    """Return the RCE adapters that one `save_pretrained` wrote, by subfolder."""
    subfolders = [path.parent.relative_to(directory).as_posix() for path in sorted(directory.rglob(CONFIG_NAME))]
    locations = [AdapterLocation.from_name(directory, subfolder=subfolder) for subfolder in subfolders]
    return {location.subfolder: SavedAdapter.from_location(location) for location in locations if location.is_rce}
