"""Evaluation of any causal language model, with or without an adapter: exact match, drift, and streams of tasks."""

from .drift import Drift, measure_drift
from .exact_match import Prediction, Scores, exact_match
from .generation import generate
from .stream import StreamResult, StreamTask, read_stream, run_stream

__all__ = [
    "Drift",
    "Prediction",
    "Scores",
    "StreamResult",
    "StreamTask",
    "exact_match",
    "generate",
    "measure_drift",
    "read_stream",
    "run_stream",
]
