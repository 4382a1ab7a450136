"""The adapter's current version, which is replaced when its files change and the new ones are valid."""

import logging
import shutil
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from peft.utils import CONFIG_NAME
from torch import Tensor

from ..concepts.library import Library
from ..concepts.serialization import AdapterError
from ..evolution.candidate import CandidateParameters
from ..modeling.paged_state import LibrarySnapshot
from ..modeling.runner import DecoderRunner
from ..sharing.files import LIBRARY_MARKER, TOKENIZER_FILES, AdapterLocation, select_library_tensors
from ..tuner.adapter import Adapter
from ..tuner.config import RCEConfig
from ..tuner.snapshot import create_snapshot
from ..utils.hashing import hash_file
from ..utils.json_types import JSONObject
from ..utils.location import Location, find_adapter_weights

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class AdapterVersion:
    """One saved state of the adapter.

    Attributes:
        id: The first 12 digits of the digest of its weights file.
        library: Its concepts and facts.
        snapshot: Applies the library to a request.
        other_weights: The file's tensors that are not part of the library, such as saved embeddings.
        tokenizer_digests: By name, the digests of the tokenizer files that were saved with it.
    """

    id: str
    library: Library
    snapshot: LibrarySnapshot
    other_weights: dict[str, Tensor]
    tokenizer_digests: dict[str, str]

    @classmethod
    def from_location(cls, location: Location, runner: DecoderRunner) -> "AdapterVersion":
        """Load the RCE adapter at `location` for the model of `runner`, which is not modified."""
        if not location.is_remote:
            # All files must come from one directory, even if a symbolic link changes meanwhile.
            location = Location.resolve(Path(location.name))
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
            # Loaded tensors can map their file, so overwriting the original in place would change a live library.
            weights_path = Path(shutil.copy(find_adapter_weights(location), directory))
            shutil.copy(location.find_file(CONFIG_NAME) or Path(location.name, CONFIG_NAME), directory)
            copy = AdapterLocation.from_name(directory)
            if not copy.is_rce:
                raise AdapterError("it is not an RCE adapter")
            config, weights, digest = RCEConfig.from_pretrained(directory), copy.load_weights(), hash_file(weights_path)
        parameters = CandidateParameters(config.create_layout(runner.decoder), config).to(runner.device)
        adapter = Adapter(config, parameters, runner.fingerprint)
        adapter.load_state_dict(select_library_tensors(weights))
        return cls(
            digest[:12],
            adapter.engine.library,
            create_snapshot([adapter]),
            {name: tensor for name, tensor in weights.items() if LIBRARY_MARKER not in name},
            {name: hash_file(path) for name in TOKENIZER_FILES if (path := location.find_file(name))},
        )

    def check_replacement(self, other: "AdapterVersion") -> None:
        """Raise `AdapterError` if `other` differs in more than its library, which is all that a reload replaces."""
        if other.tokenizer_digests != self.tokenizer_digests:
            raise AdapterError("its tokenizer files differ, which needs a restart")
        for name in self.other_weights.keys() | other.other_weights.keys():
            old, new = self.other_weights.get(name), other.other_weights.get(name)
            if old is None or new is None or not torch.equal(old, new):
                raise AdapterError(f"its tensor {name} differs, which needs a restart")


def describe_targets(version: AdapterVersion | None, targets: Iterable[int]) -> JSONObject:
    """Return the `rce` field of a response for entries of `Router.targets`. `version` is None for the base model."""
    if version is None:
        return {"version": None, "concepts": [], "facts": []}
    concepts, facts = version.library.concepts, version.library.facts
    targets = [target for target in dict.fromkeys(targets) if target >= 0]
    return {
        "version": version.id,
        "concepts": [{"id": concepts[i].id, "name": concepts[i].name} for i in targets if i < len(concepts)],
        "facts": [facts.ids[i - len(concepts)] for i in targets if facts is not None and i >= len(concepts)],
    }


class AdapterWatcher:
    """Keeps `current` equal to the latest valid version of an adapter. A Hub adapter stays at its commit.

    Attributes:
        current: The version for new requests.
        error: Why the files on disk are not being served, or None if they are.
    """

    def __init__(
        self, location: Location, runner: DecoderRunner, check_version: Callable[[AdapterVersion], None] | None = None
    ) -> None:
        """Load the first version.

        Args:
            location: The adapter.
            runner: The model that it is loaded for.
            check_version: Raises an error for a version that cannot be served at present.
        """
        self._location, self._runner = location, runner
        self._check_version = check_version or (lambda version: None)
        self._signature = self._read_signature()
        self._pending: AdapterVersion | None = None
        self.current = AdapterVersion.from_location(location, runner)
        self.error: str | None = None
        self._check_version(self.current)

    def _read_signature(self) -> list[tuple[object, ...]]:
        paths = [] if self._location.is_remote else sorted(Path(self._location.name).glob("*.*"))
        results = {
            path.name: path.stat() for path in paths if path.name.startswith("adapter_") or path.name in TOKENIZER_FILES
        }
        return [(name, stat.st_ino, stat.st_size, stat.st_ctime_ns) for name, stat in results.items()]

    def poll_files(self) -> None:
        """Load the files if they have changed. After any failure the previous version keeps serving."""
        try:
            if (signature := self._read_signature()) != self._signature:
                self._signature, self._pending = signature, None
                version = AdapterVersion.from_location(self._location, self._runner)
                self.current.check_replacement(version)
                self._pending = version
            if self._pending is not None:
                self._check_version(self._pending)
                self.current, self._pending, self.error = self._pending, None, None
                logger.info("serving version %s of the adapter", self.current.id)
        except Exception as error:
            if str(error) != self.error:
                logger.warning(
                    "still serving version %s, because the new files are rejected: %s", self.current.id, error
                )
            self.error = str(error)
