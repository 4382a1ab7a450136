"""Progress callbacks of long-running jobs."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with the name of a stage, the number of completed units and their total."""


def ignore_progress(stage: str, completed: int, total: int) -> None:
    """Discard a progress report. This is the default `Progress`."""


def add_stage_suffix(progress: Progress, suffix: str) -> Progress:
    """Return a callback that appends `suffix` to each stage name, to distinguish the runs of one job."""
    return lambda stage, completed, total: progress(f"{stage} {suffix}", completed, total)
