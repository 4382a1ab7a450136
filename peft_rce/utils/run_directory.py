"""The output directory of a training run: no existing file is overwritten, and a killed run can resume."""

import json
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NotRequired, TypedDict, cast

from filelock import FileLock, Timeout

from .hashing import hash_file
from .json_types import JSONObject
from .output import (
    RECORD_NAME,
    STAGING_PREFIX,
    OutputError,
    apply_umask,
    require_empty_directory,
    write_text_atomically,
)

logger = logging.getLogger(__name__)

SECRET_FIELD = "secret id"
"""The field of a run that identifies the secret with which its other fields were hashed."""

_WORK_NAME = "unfinished"
_RUN_NAME = "run.json"
_LOCK_NAME = "lock"
_MARKER_NAME = "complete"
_WEIGHTS_NAME = "adapter_model.safetensors"


class SavedResult(TypedDict):
    """The fields of a `TrainingResult`, without its path."""

    steps: int
    loss: float
    summary: str | None
    new_concepts: NotRequired[list[str]]


class RunRecord(TypedDict):
    """The content of `training.json`. `run` contains every input that determines the result."""

    chat: bool
    run: JSONObject
    result: SavedResult
    weights_sha256: NotRequired[str]


def _read_json_object(path: Path) -> JSONObject:
    """Return the JSON object in a file, or an empty one if the file is missing or contains anything else."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def _read_run(path: Path) -> JSONObject | None:
    """Return the inputs of the run that wrote a file, or None if it is missing or another program wrote it."""
    run = _read_json_object(path).get("run")
    return run if isinstance(run, dict) else None


def _is_intact(checkpoint: Path) -> bool:
    """Return whether every file of a checkpoint has the digest that its marker records."""
    digests = _read_json_object(checkpoint / _MARKER_NAME)
    return bool(digests) and all(_has_digest(checkpoint / name, digest) for name, digest in digests.items())


def _has_digest(path: Path, digest: object) -> bool:
    return path.is_file() and hash_file(path) == digest


def _list_differences(previous_run: JSONObject, run: JSONObject) -> str:
    if previous_run.get(SECRET_FIELD) != run.get(SECRET_FIELD):
        return "the secret that keys its hashes (`peft_rce/secret` under HF_HOME), so its inputs cannot be compared"
    return ", ".join(key for key in run | previous_run if previous_run.get(key) != run.get(key))


def remove_run_leftovers(directory: Path) -> None:
    """Delete what a finished run in `directory` must not keep: hashes without a key, and checkpoints after a kill."""
    if (run := _read_run(directory / RECORD_NAME)) is None or "data" not in run:
        return
    if SECRET_FIELD not in run:
        record = _read_json_object(directory / RECORD_NAME)
        write_text_atomically(directory / RECORD_NAME, json.dumps({"chat": record.get("chat")}) + "\n")
    if _read_run(directory / _WORK_NAME / _RUN_NAME) == run:
        with suppress(OSError), FileLock(directory / _WORK_NAME / _LOCK_NAME, blocking=False):
            _remove_work_directory(directory / _WORK_NAME)


def _remove_work_directory(work_directory: Path) -> None:
    """Delete the checkpoints and the staged adapter, and then the record that identifies them as the run's."""
    for directory in [path for path in work_directory.iterdir() if path.is_dir()]:
        (directory / _MARKER_NAME).unlink(missing_ok=True)
        shutil.rmtree(directory)
    shutil.rmtree(work_directory, ignore_errors=True)


class RunDirectory:
    """The output directory of a training run.

    Checkpoints are stored in a subdirectory until the adapter is published. A run is identified by a dict of every
    input that determines its result, and only the same run may use a directory again.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.work_directory = self.path / _WORK_NAME
        self.staging_directory = self.work_directory / "adapter"
        owns_work_directory = self._owns_work_directory()
        # Files beside the work directory can belong to a run only once it has started to publish its adapter.
        if not (_read_run(self.path / RECORD_NAME) or (owns_work_directory and self.staging_directory.exists())):
            require_empty_directory(self.path, ignored_names=[_WORK_NAME] if owns_work_directory else [])

    def _owns_work_directory(self) -> bool:
        """Return whether a run created the work directory, rather than a user who chose the same name."""
        directory = self.work_directory
        if not directory.is_dir():
            return False
        initial_files = {directory / _LOCK_NAME, *directory.glob(f"{STAGING_PREFIX}*")}
        return _read_run(directory / _RUN_NAME) is not None or set(directory.iterdir()) <= initial_files

    def find_finished_record(self, run: JSONObject) -> RunRecord | None:
        """Return the record of `run` if it has finished. Another run's or a modified result raises `OutputError`."""
        record_path = self.path / RECORD_NAME
        record = cast(RunRecord, _read_json_object(record_path)) if _read_run(record_path) else None
        if record and (differences := _list_differences(record["run"], run)):
            raise OutputError(
                f"{self.path} already contains the result of another run, which differs in: {differences}; "
                "choose a new or empty directory"
            )
        has_config = (self.path / "adapter_config.json").is_file()
        if record and not (has_config and _has_digest(self.path / _WEIGHTS_NAME, record.get("weights_sha256"))):
            raise OutputError(
                f"the adapter in {self.path} was modified or removed after training; choose a new or empty directory"
            )
        previous_run = _read_run(self.work_directory / _RUN_NAME) or run
        if (differences := _list_differences(previous_run, run)) and self.find_latest_checkpoint():
            raise OutputError(
                f"{self.path} contains an unfinished run that differs in: {differences}; "
                "repeat its arguments to resume it, or choose another directory"
            )
        return record

    @contextmanager
    def acquire_lock(self, run: JSONObject) -> Iterator[None]:
        """Lock the directory, and delete corrupt checkpoints. A run that fails before its first one leaves no file."""
        self.work_directory.mkdir(parents=True, exist_ok=True)
        file_lock = FileLock(self.work_directory / _LOCK_NAME)
        try:
            file_lock.acquire(blocking=False)
        except Timeout as error:
            raise OutputError(f"another run is writing to {self.path}") from error
        try:
            write_text_atomically(self.work_directory / _RUN_NAME, json.dumps({"run": run}))
            for checkpoint in self.work_directory.glob("checkpoint-*"):
                if not _is_intact(checkpoint):
                    logger.warning("discarding %s, which is incomplete or corrupt", checkpoint)
                    shutil.rmtree(checkpoint)
            yield
        finally:
            file_lock.release()
            if not self.find_latest_checkpoint():
                self.remove_work_directory()

    def mark_checkpoint_complete(self, step: int) -> None:
        """Record the digests of the checkpoint of `step`, so that a partial or truncated one is never resumed."""
        checkpoint = self.work_directory / f"checkpoint-{step}"
        paths = [path for path in checkpoint.rglob("*") if path.is_file() and path.name != _MARKER_NAME]
        apply_umask(paths)
        digests = {path.relative_to(checkpoint).as_posix(): hash_file(path) for path in paths}
        write_text_atomically(checkpoint / _MARKER_NAME, json.dumps(digests))

    def find_latest_checkpoint(self) -> Path | None:
        """Return the complete checkpoint with the highest step, or None."""
        checkpoints = (marker.parent for marker in self.work_directory.glob(f"checkpoint-*/{_MARKER_NAME}"))
        return max(checkpoints, key=lambda path: int(path.name.removeprefix("checkpoint-")), default=None)

    def publish_adapter(self, record: RunRecord) -> None:
        """Move the adapter out of `staging_directory`. `record` is moved last, and marks the result as complete."""
        record = record | {"weights_sha256": hash_file(self.staging_directory / _WEIGHTS_NAME)}
        (self.staging_directory / RECORD_NAME).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
        apply_umask(self.staging_directory.rglob("*"))
        for path in sorted(self.staging_directory.iterdir(), key=lambda path: path.name == RECORD_NAME):
            path.replace(self.path / path.name)
        self.remove_work_directory()

    def remove_work_directory(self) -> None:
        """Delete the work directory, unless a user created it."""
        if self._owns_work_directory():
            _remove_work_directory(self.work_directory)
