"""The benchmarks of the paper, with GSM8K and SCAN, on any causal model.

suite = load_benchmark("bbh", cot=True)    # needs no model, so invalid data fails early
scores = run_benchmark(model, tokenizer, suite, Decoding(samples=16))
"""

from .decoding import Decoding
from .problems import Problem, Suite
from .registry import BENCHMARKS, MissingExtraError, load_benchmark
from .scoring import BenchmarkScores, ProblemResult, run_benchmark

__all__ = [
    "BENCHMARKS",
    "BenchmarkScores",
    "Decoding",
    "MissingExtraError",
    "Problem",
    "ProblemResult",
    "Suite",
    "load_benchmark",
    "run_benchmark",
]
