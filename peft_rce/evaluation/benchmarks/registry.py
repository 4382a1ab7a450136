"""The benchmarks by name, and the options that each takes."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec

from ...data import DataError
from ...utils.location import Name
from ...utils.validation import require_at_least
from . import arc, bbh, gpqa, hle, mathematics, scan
from .problems import LoadOptions, Suite

_EXTRA_MODULES = {"lm_eval": "lm-eval", "math_verify": "math-verify"}


class MissingExtraError(RuntimeError):
    """The extra `eval` is not installed."""


def require_extra(purpose: str) -> None:
    """Raise `MissingExtraError`, which names `purpose`, unless the extra `eval` is installed."""
    missing = [package for module, package in _EXTRA_MODULES.items() if find_spec(module) is None]
    if missing:
        raise MissingExtraError(
            f"{purpose} needs {' and '.join(missing)}: in peft_rce's directory, run pip install '.[eval]'"
        )


@dataclass(frozen=True)
class Benchmark:
    """The loader of a benchmark, and the values that it accepts for each option."""

    load: Callable[[LoadOptions], Suite]
    needs_extra: bool = False
    splits: tuple[str, ...] = ("test",)
    subsets: tuple[str, ...] | None = ()
    """None if `load` validates the subset."""
    shifts: tuple[str, ...] = ()


_TEST_AND_TRAIN = ("test", "train")
BENCHMARKS = {
    "arc-agi-2": Benchmark(arc.load_arc, splits=_TEST_AND_TRAIN, shifts=tuple(arc.SHIFTS)),
    "math": Benchmark(mathematics.load_math, needs_extra=True, splits=_TEST_AND_TRAIN),
    "bbh": Benchmark(bbh.load_bbh, needs_extra=True, subsets=None),
    "gpqa": Benchmark(gpqa.load_gpqa, needs_extra=True, subsets=gpqa.SUBSETS),
    "hle": Benchmark(hle.load_hle),
    "gsm8k": Benchmark(mathematics.load_gsm8k, needs_extra=True, splits=_TEST_AND_TRAIN),
    "scan": Benchmark(scan.load_scan, splits=_TEST_AND_TRAIN, subsets=scan.SUBSETS),
}


def load_benchmark(
    name: str,
    data: Name | None = None,
    *,
    subset: str | None = None,
    split: str = "test",
    limit: int | None = None,
    cot: bool = False,
    shift: str | None = None,
    seed: int = 0,
) -> Suite:
    """Load the problems of a benchmark. No model is needed.

    Args:
        name: A key of `BENCHMARKS`.
        data: A file, a directory or a Hub id. The default is the benchmark's standard Hub id.
        subset: A subset of GPQA or SCAN, or BBH tasks separated by commas.
        split: "test", or "train" if the benchmark has a training split.
        limit: The maximum number of problems.
        cot: Whether to prompt for a chain of thought.
        shift: A distribution shift of ARC: "colour", "rotation" or "distractor".
        seed: The seed of ARC's shifts and of the order of GPQA's choices.

    Returns:
        The problems, for `run_benchmark`.

    Raises:
        ValueError: If the benchmark does not accept an option.
        DataError: If the data is missing, malformed or empty.
        MissingExtraError: If the benchmark needs the extra `eval`, which is not installed.
    """
    if name not in BENCHMARKS:
        raise ValueError(f"`name` must be one of {', '.join(BENCHMARKS)}, but got {name!r}")
    benchmark = BENCHMARKS[name]
    for option, value, choices in (
        ("split", split, benchmark.splits),
        ("subset", subset, benchmark.subsets),
        ("shift", shift, benchmark.shifts),
    ):
        if value is not None and choices is not None and value not in choices:
            raise ValueError(f"{name} has no {option} {str(value)!r}; it has {', '.join(choices) or 'none'}")
    require_at_least("limit", limit, 1)
    if benchmark.needs_extra:
        require_extra(f"the benchmark {name}")
    suite = benchmark.load(
        LoadOptions(None if data is None else os.fspath(data), subset, split, limit, cot, shift, seed)
    )
    if not suite.problems:
        raise DataError("; ".join([f"{data or name} has no row to score", *suite.notes]))
    return suite
