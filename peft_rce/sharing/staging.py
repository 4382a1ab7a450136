"""Atomic writes to a directory: an interrupted write leaves the previous files."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from peft.utils import SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME

from ..utils.output import apply_umask, require_empty_directory

# `Trainer` uploads nothing that begins with an underscore.
_PREFIX = "_rce-saving-"
_STALE_AFTER_SECONDS = 3600
_OTHER_FORMAT = {SAFETENSORS_WEIGHTS_NAME: WEIGHTS_NAME, WEIGHTS_NAME: SAFETENSORS_WEIGHTS_NAME}


@contextmanager
def stage_files(output_directory: Path, *, overwrite: bool = True) -> Iterator[Path]:
    """Yield an empty directory, and move its files to `output_directory` if the block raises no exception.

    Args:
        output_directory: It is created if necessary. The modes of the new files follow the umask.
        overwrite: Whether `output_directory` may already contain files.

    Raises:
        OutputError: If `overwrite` is false and `output_directory` is not empty, before or after the block.
    """
    if not overwrite:
        require_empty_directory(output_directory)
    output_directory.mkdir(parents=True, exist_ok=True)
    _remove_stale_directories(output_directory)
    with tempfile.TemporaryDirectory(prefix=_PREFIX, dir=output_directory, ignore_cleanup_errors=True) as name:
        work_directory, staging_directory = Path(name), Path(name, "new")
        staging_directory.mkdir()
        yield staging_directory
        if not overwrite:
            require_empty_directory(output_directory, ignored_name=work_directory.name)
        _publish_files(staging_directory, output_directory, work_directory)


def _remove_stale_directories(output_directory: Path) -> None:
    """Remove the work directories of killed saves. A recent one may belong to a process that is still saving."""
    for work_directory in output_directory.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if time.time() - work_directory.stat().st_mtime > _STALE_AFTER_SECONDS:
                shutil.rmtree(work_directory)


def _publish_files(staging_directory: Path, output_directory: Path, backup_directory: Path) -> None:
    # The weights are moved last. They are self-describing, so a kill between two renames leaves a complete library.
    sources = [path for path in staging_directory.rglob("*") if path.is_file()]
    sources.sort(key=lambda path: (path.name in _OTHER_FORMAT, path))
    moves = [
        (source, output_directory / source.relative_to(staging_directory), backup_directory / str(index))
        for index, source in enumerate(sources)
    ]
    for source, target, backup in moves:
        with source.open("r+b") as file:
            os.fsync(file.fileno())
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.exists():
            _create_backup(target, backup)
    apply_umask(sources)
    try:
        for source, target, _ in moves:
            source.replace(target)
    except BaseException:
        for source, target, backup in moves:
            if not source.exists():
                backup.replace(target) if backup.exists() else target.unlink()
        raise
    for _, target, _ in moves:
        if target.name in _OTHER_FORMAT:
            # Loaders would prefer a previous safetensors file to a new pickle.
            target.with_name(_OTHER_FORMAT[target.name]).unlink(missing_ok=True)


def _create_backup(path: Path, backup: Path) -> None:
    try:
        backup.hardlink_to(path.resolve())
    except OSError:
        shutil.copy2(path, backup)
