"""The adapter's current version, which is replaced when its files change and the new ones are valid."""

import hashlib
import json
import logging
import shutil
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from peft.utils import CONFIG_NAME
from torch import Tensor

from ..concepts.device import fill_cache, get_router
from ..concepts.library import Library
from ..concepts.serialization import AdapterError
from ..evolution.candidate import CandidateParameters
from ..loading import ModelSource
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

_TOKENIZER_SETTINGS = ("chat_template", "response_template", "bos_token", "eos_token")
_TOKENIZER_DIGESTS: dict[tuple[str, ...], str] = {}
"""By the digests of a tokenizer's files, so that 50 adapters with the same files load it once."""


@dataclass(frozen=True)
class AdapterVersion:
    """One saved state of the adapter.

    Attributes:
        id: The first 12 digits of the digest of its weights file.
        snapshot: Applies the library to a request.
        other_weights: The file's tensors that are not part of the library, such as saved embeddings.
        tokenizer_digest: Equal for two versions whose tokenizers give the same tokens.
        without_facts: The version for requests that turn facts off, or None if it has none.
    """

    id: str
    library: Library
    snapshot: LibrarySnapshot
    other_weights: dict[str, Tensor]
    tokenizer_digest: str
    strictness: float
    without_facts: "AdapterVersion | None" = None

    @classmethod
    def from_source(cls, source: ModelSource, runner: DecoderRunner) -> "AdapterVersion":
        """Load the RCE adapter of `source` for the model of `runner`, which is not modified."""
        location = source.adapter
        assert location is not None
        if not location.is_remote:
            # All files must come from one directory, even if a symbolic link changes meanwhile.
            location = Location.resolve_name(Path(location.name))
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
        library = adapter.engine.library
        # A library that does not fit on the device, or whose encoder is missing, is rejected here and fails no request.
        fill_cache(library, config.top_k, runner.device)
        if library.space is not None and (router := get_router(library, runner.device)) and router.needs_encoder:
            runner.encode_prompts(library.space, [[0]])
        version = cls(
            digest[:12],
            library,
            create_snapshot([adapter]),
            {name: tensor for name, tensor in weights.items() if LIBRARY_MARKER not in name},
            _hash_tokenizer(ModelSource(source.base, location)),
            config.strictness,
        )
        if library.facts is None:
            return version
        adapter.engine.set_library(replace(library, facts=None))
        fill_cache(adapter.engine.library, config.top_k, runner.device)
        without_facts = replace(version, library=adapter.engine.library, snapshot=create_snapshot([adapter]))
        return replace(version, without_facts=without_facts)

    def check_compatibility(self, other: "AdapterVersion", remedy: str) -> None:
        """Raise `AdapterError`, which names `remedy`, if `other` differs in more than its library."""
        if other.tokenizer_digest != self.tokenizer_digest:
            raise AdapterError(f"its tokenizer or chat template differs, which needs {remedy}")
        for name in self.other_weights.keys() | other.other_weights.keys():
            old, new = self.other_weights.get(name), other.other_weights.get(name)
            if old is None or new is None or not torch.equal(old, new):
                raise AdapterError(f"its tensor {name} differs, which needs {remedy}")


def _hash_tokenizer(source: ModelSource) -> str:
    """Return a digest of the tokenizer's behavior. Saving a tokenizer again changes its files, such as its padding."""
    location = source.adapter if source.adapter and source.has_adapter_tokenizer() else source.base
    # A Hub commit never changes, and looking for the files that it lacks would need a connection.
    hashes = (hash_file(path) for name in TOKENIZER_FILES if (path := location.find_file(name)))
    key = (repr(location),) if location.is_remote else tuple(hashes)
    if key not in _TOKENIZER_DIGESTS:
        tokenizer = source.load_tokenizer()
        state = json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else tokenizer.get_vocab()
        settings = {name: getattr(tokenizer, name, None) for name in _TOKENIZER_SETTINGS}
        text = json.dumps(state | settings | {"padding": None, "truncation": None}, sort_keys=True)
        _TOKENIZER_DIGESTS[key] = hashlib.sha256(text.encode()).hexdigest()
    return _TOKENIZER_DIGESTS[key]


def describe_route(
    version: AdapterVersion | None, targets: Iterable[int], scores: Sequence[float] | None = None
) -> JSONObject:
    """Return the `rce` field of a response. `targets` and `scores` are as in `RequestRouting`."""
    concepts, facts = ((), None) if version is None else (version.library.concepts, version.library.facts)
    targets = [target for target in dict.fromkeys(targets) if target >= 0]
    similarity, confirmation = scores or (-1, 0)
    return {
        "version": None if version is None else version.id,
        "concepts": [{"id": concepts[i].id, "name": concepts[i].name} for i in targets if i < len(concepts)],
        "facts": [facts.ids[i - len(concepts)] for i in targets if facts is not None and i >= len(concepts)],
        "scores": {"similarity": round(similarity, 4), "confirmation": round(confirmation, 4) or None}
        if similarity > -1
        else None,
    }


class AdapterWatcher:
    """Keeps `current` at the latest valid version of a local adapter. `error` is why newer files are rejected."""

    def __init__(
        self,
        name: str,
        source: ModelSource,
        runner: DecoderRunner,
        check_version: Callable[[AdapterVersion], None] | None = None,
    ) -> None:
        """Load the first version. `check_version` raises an error for a version that cannot be served at present."""
        self._name, self._source, self._runner = name, source, runner
        self._check_version = check_version or (lambda version: None)
        self._signature = self._read_signature()
        self._pending: AdapterVersion | None = None
        self.current = AdapterVersion.from_source(source, runner)
        self.error: str | None = None
        self._check_version(self.current)

    def _read_signature(self) -> list[tuple[object, ...]]:
        location = self._source.adapter
        paths = [] if location is None or location.is_remote else sorted(Path(location.name).glob("*.*"))
        results = {
            path.name: path.stat() for path in paths if path.name.startswith("adapter_") or path.name in TOKENIZER_FILES
        }
        return [(name, stat.st_ino, stat.st_size, stat.st_ctime_ns) for name, stat in results.items()]

    def poll_files(self) -> None:
        """Load the files if they have changed. After any failure the previous version keeps serving."""
        try:
            if (signature := self._read_signature()) != self._signature:
                self._signature, self._pending = signature, None
                version = AdapterVersion.from_source(self._source, self._runner)
                self.current.check_compatibility(version, "a restart")
                self._pending = version
            if self._pending is not None:
                self._check_version(self._pending)
                self.current, self._pending, self.error = self._pending, None, None
                logger.info("serving version %s of %s", self.current.id, self._name)
        except Exception as error:
            if str(error) != self.error:
                message = "still serving version %s of %s, because the new files are rejected: %s"
                logger.warning(message, self.current.id, self._name, error)
            self.error = str(error)
