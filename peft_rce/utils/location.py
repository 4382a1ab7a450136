"""Resolve the name of a model or an adapter to a local directory or to one commit of a Hub repository."""

import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Self

from huggingface_hub import get_cached_repo_tree, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import CachedRepoTreeNotFoundError, LocalEntryNotFoundError, RemoteEntryNotFoundError

Name = str | os.PathLike[str]
Token = str | bool | None


class LoadError(ValueError):
    """A model or an adapter cannot be loaded. The message names it and the cause."""


class OfflineError(LoadError):
    """A file is not in the Hub cache, and the Hub is unreachable."""


def normalize_subfolder(subfolder: str | None) -> str:
    """Return `subfolder` as a relative POSIX path, or raise `LoadError` if it leaves its parent directory."""
    path = PurePosixPath(subfolder or "")
    if path.is_absolute() or ".." in path.parts:
        raise LoadError(f"`subfolder` must be a path inside the directory or the repository, but got {subfolder!r}")
    return "/".join(path.parts)


@dataclass(frozen=True)
class Location:
    """A local directory or a Hub repository."""

    name: str
    """An absolute path, so that it is valid in any working directory, or a Hub id."""
    is_remote: bool
    subfolder: str = ""
    revision: str | None = None
    token: Token = field(default=None, repr=False)

    @classmethod
    def resolve_name(
        cls, name: Name, *, revision: str | None = None, subfolder: str | None = None, token: Token = None
    ) -> Self:
        """Return the directory `name` if it exists, and otherwise the Hub repository. A `Path` is never a Hub id."""
        text, path, subfolder = os.fspath(name), Path(name).expanduser(), normalize_subfolder(subfolder)
        if text and path.is_dir():
            if revision is not None:
                raise LoadError(f"{text} is a directory, which has no revision {revision!r}")
            return cls(str(path.resolve()), False, subfolder)
        if text and path.exists():
            raise LoadError(f"{text} is a file; pass the directory that contains the model or the adapter")
        if not isinstance(name, str) or not text or text.startswith((".", "/", "~")) or text.count("/") > 1:
            raise LoadError(f"no such directory: {text}")
        return cls(text, True, subfolder, revision, token)

    def pin_revision(self, file_name: str) -> Self | None:
        """Return this location at its current commit, or None if it has no file named `file_name`.

        A push between two downloads then cannot mix the files of two commits.
        """
        if (path := self.find_file(file_name)) is None:
            return None
        # The Hub cache stores a file under the hash of its commit.
        return replace(self, revision=path.parents[len(Path(self.subfolder).parts)].name) if self.is_remote else self

    def find_file(self, file_name: str) -> Path | None:
        """Return the local path of a file, after downloading it if necessary, or None if it does not exist."""
        if not self.is_remote:
            path = Path(self.name, self.subfolder, file_name)
            return path if path.is_file() else None
        repo_path = str(PurePosixPath(self.subfolder, file_name))
        # A commit never changes, so its cache entries need no request, which is slow to fail without a connection.
        if re.fullmatch("[0-9a-f]{40}", self.revision or "") and self._is_cached_as_missing(repo_path):
            return None
        try:
            return Path(hf_hub_download(self.name, repo_path, revision=self.revision, token=self.token))
        except RemoteEntryNotFoundError:
            return None
        except LocalEntryNotFoundError as error:
            # A mirror's status 404 can lack the headers by which the client recognizes a missing file.
            status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
            if status == 404 or self._is_cached_as_missing(repo_path):
                return None
            raise OfflineError(
                f"{self.name} is not a local directory, and its {repo_path} is not in the Hub cache, while the Hub is "
                f"offline or unreachable ({error.__cause__ or error}); check the connection and HF_HUB_OFFLINE"
            ) from error
        except Exception as error:  # The errors of the Hub client and of its HTTP library share no base class.
            raise LoadError(
                f"{self.name} is not a local directory, and fetching it from the Hub failed: {error}"
            ) from error

    def _is_cached_as_missing(self, repo_path: str) -> bool:
        """Return whether an earlier request, or the file list of a snapshot download, shows the file to be absent."""
        # The result is a path, None for an unknown file, or a sentinel for a missing one.
        if not isinstance(try_to_load_from_cache(self.name, repo_path, revision=self.revision), str | None):
            return True
        try:
            return all(file.path != repo_path for file in get_cached_repo_tree(self.name, revision=self.revision))
        except CachedRepoTreeNotFoundError:
            return False


def find_adapter_weights(location: Location) -> Path:
    """Return the local path of an adapter's weights file, or raise `LoadError` if it has none."""
    # Importing PEFT's names for these files would register the tuner, which needs this module.
    if path := location.find_file("adapter_model.safetensors") or location.find_file("adapter_model.bin"):
        return path
    raise LoadError(f"{location.name} has no adapter_model.safetensors")
