"""Atomic writes to a directory: an interrupted write leaves the previous files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from peft.utils import SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME

from ..utils.output import StagedFiles, require_empty_directory
from ..utils.run_directory import remove_run_leftovers

_OTHER_FORMAT = {SAFETENSORS_WEIGHTS_NAME: WEIGHTS_NAME, WEIGHTS_NAME: SAFETENSORS_WEIGHTS_NAME}


@contextmanager
def stage_files(output_directory: Path, *, overwrite: bool = True) -> Iterator[Path]:
    """Yield an empty directory, and move its files to `output_directory` if the block raises no exception.

    Without `overwrite`, `output_directory` must be empty before and after the block.
    """
    if not overwrite:
        require_empty_directory(output_directory)
    output_directory.mkdir(parents=True, exist_ok=True)
    with StagedFiles.begin_save(output_directory) as staged:
        yield staged.directory
        if not overwrite:
            require_empty_directory(output_directory, ignored_names=[staged.root.name, staged.lock_path.name])
        # The weights are moved last. They are self-describing, so a kill between two renames leaves a complete library.
        sources = [path for path in staged.directory.rglob("*") if path.is_file()]
        staged.publish_files(sorted(sources, key=lambda path: (path.name in _OTHER_FORMAT, path)))
    for source in sources:
        if source.name in _OTHER_FORMAT:
            # Loaders would prefer a previous safetensors file to a new pickle.
            target = output_directory / source.relative_to(staged.directory)
            target.with_name(_OTHER_FORMAT[source.name]).unlink(missing_ok=True)
    remove_run_leftovers(output_directory)
