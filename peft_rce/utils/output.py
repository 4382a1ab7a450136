"""Output files and directories: their validation, their modes, and atomic writes."""

import json
import os
import shutil
import stat
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

RECORD_NAME = "training.json"
# `Trainer` uploads nothing that begins with an underscore.
STAGING_PREFIX = "_rce-saving-"


class OutputError(ValueError):
    """An output directory cannot be used."""


def require_writable_directory(directory: Path) -> None:
    """Raise `OutputError` unless `directory` is writable or can be created."""
    existing = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise OutputError(f"{existing} is a file, so {directory} cannot be the output directory")
    if not os.access(existing, os.W_OK):
        raise OutputError(f"cannot write to {existing}")


def require_empty_directory(directory: Path, *, ignored_names: Iterable[str] = ()) -> None:
    """Undo killed saves in `directory`, and raise `OutputError` if it has entries other than `ignored_names`."""
    require_writable_directory(directory)
    undo_killed_saves(directory)
    if directory.exists() and (names := sorted({path.name for path in directory.iterdir()}.difference(ignored_names))):
        listing = ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
        raise OutputError(f"{directory} already contains {listing}; choose a new or empty directory")


def apply_umask(paths: Iterable[Path]) -> None:
    """Set the mode of each file to that of a new file beside it. safetensors creates its files with mode 0o600."""
    for path in [path for path in paths if path.is_file()]:
        # Reading the umask means setting it, which would affect other threads.
        probe = path.with_name(f".{uuid.uuid4().hex}")
        probe.touch()
        mode = stat.S_IMODE(probe.stat().st_mode)
        probe.unlink()
        if mode != stat.S_IMODE(path.stat().st_mode):
            path.chmod(mode)


class StagedFiles:
    """New files for the parent of `root`. A lock file beside `root` is held for as long as their writer is alive."""

    def __init__(self, root: Path) -> None:
        self.root, self.lock_path, self.directory = root, root.with_suffix(".lock"), root / "new"
        self._journal_path = root / "journal.json"

    @classmethod
    @contextmanager
    def begin_save(cls, output_directory: Path) -> Iterator["StagedFiles"]:
        """Yield an instance with an empty `directory`, and delete what was not published afterwards."""
        undo_killed_saves(output_directory)
        staged = cls(output_directory / f"{STAGING_PREFIX}{uuid.uuid4().hex}")
        with ExitStack() as stack:
            stack.callback(staged.lock_path.unlink, missing_ok=True)
            # On a file system without locks, no other process can acquire this one either.
            with suppress(OSError):
                stack.enter_context(FileLock(staged.lock_path))
            stack.callback(shutil.rmtree, staged.root, ignore_errors=True)
            staged.directory.mkdir(parents=True)
            yield staged

    def publish_files(self, sources: list[Path]) -> None:
        """Move `sources` from `directory` to the output directory in order, or restore its files on an exception."""
        names = [source.relative_to(self.directory).as_posix() for source in sources]
        for source, target, backup in self._list_moves(names):
            with source.open("r+b") as file:
                os.fsync(file.fileno())
            target.parent.mkdir(parents=True, exist_ok=True)
            if target.exists():
                try:
                    backup.hardlink_to(target.resolve())
                except OSError:
                    shutil.copy2(target, backup)
        apply_umask(sources)
        self._journal_path.write_text(json.dumps(names), encoding="utf-8")
        try:
            for source, target, _ in self._list_moves(names):
                source.replace(target)
        except BaseException:
            self._undo_moves(self._list_moves(names))
            raise
        self._journal_path.unlink()

    def undo_killed_save(self) -> None:
        """Restore the files of a partial publication, unless one of them has been written again since."""
        with suppress(FileNotFoundError, ValueError):
            moves = self._list_moves(json.loads(self._journal_path.read_text(encoding="utf-8")))
            start_time = self._journal_path.stat().st_mtime_ns
            is_modified = any(target.exists() and target.stat().st_mtime_ns > start_time for _, target, _ in moves)
            if not is_modified and any(source.exists() for source, _, _ in moves):
                self._undo_moves(moves)
            self._journal_path.unlink()
        shutil.rmtree(self.root, ignore_errors=True)

    def _list_moves(self, names: list[str]) -> list[tuple[Path, Path, Path]]:
        """Return the source, the target and the backup of each name."""
        if any(Path(name).is_absolute() or ".." in Path(name).parts for name in names):
            raise ValueError(f"{self._journal_path} names a file outside its directory")
        return [(self.directory / name, self.root.parent / name, self.root / str(i)) for i, name in enumerate(names)]

    def _undo_moves(self, moves: list[tuple[Path, Path, Path]]) -> None:
        for source, target, backup in moves:
            if not source.exists():
                # With its source back, a move is not undone twice if this process is killed too.
                source.touch() if backup.exists() else target.replace(source)
            if backup.exists():
                backup.replace(target)
            if target.parent != self.root.parent:
                with suppress(OSError):
                    target.parent.rmdir()


def undo_killed_saves(output_directory: Path) -> None:
    """Undo each save to `output_directory` whose process has died, and delete its staged files."""
    for root in {path.with_suffix("") for path in output_directory.glob(f"{STAGING_PREFIX}*")}:
        staged = StagedFiles(root)
        with suppress(OSError), FileLock(staged.lock_path, blocking=False):
            staged.undo_killed_save()
            # A writer that is waiting for this lock finds its file unlinked, and creates another.
            with suppress(OSError):
                staged.lock_path.unlink()


def write_text_atomically(path: Path, text: str) -> None:
    """Replace the file `path` with `text`. An interrupted write leaves the previous file."""
    with StagedFiles.begin_save(path.parent) as staged:
        (staged.directory / path.name).write_text(text, encoding="utf-8")
        (staged.directory / path.name).replace(path)
