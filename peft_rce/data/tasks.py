"""Small generated tasks, so that the demo needs no data.

Each completion composes two rules, a lookup and a reordering. No test prompt occurs in training.
"""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from .errors import DataError

Pair = tuple[str, str]

PROSE_PATH = Path(__file__).with_name("prose.txt")
"""Text that is unrelated to every task, for measuring drift."""

_ANIMALS = ("cat", "dog", "fox", "owl", "pig", "cow", "bear", "wolf", "duck", "frog", "goat", "lion")
_COLORS = ("red", "blue", "green", "black", "white", "pink", "brown", "gray")
_GOODS = ("cups", "hats", "pens", "keys", "bags", "maps", "toys", "books", "shoes", "lamps", "coins", "rings")
_NUMBERS = ("two", "three", "four", "five", "six", "seven", "eight", "nine")
_CAPITALS = {"France": "Paris", "Italy": "Rome", "Spain": "Madrid", "Japan": "Tokyo", "Germany": "Berlin"}
_OPPOSITES = {"north": "south", "south": "north", "east": "west", "west": "east", "up": "down", "down": "up"}


@dataclass(frozen=True)
class Task:
    """A generated task, whose rows have the columns `prompt` and `completion`."""

    name: str
    description: str
    train: list[dict[str, str]]
    test: list[dict[str, str]]


def _generate_orders() -> Iterator[Pair]:
    for (amount, word), color, goods in product(enumerate(_NUMBERS, 2), _COLORS, _GOODS):
        yield f"Order: {word} {color} {goods}\nSlip:", f" {goods} {color} {amount}"


def _generate_returns() -> Iterator[Pair]:
    for first, second, *steps in product(_OPPOSITES, _OPPOSITES, _NUMBERS[:4], _NUMBERS[:4]):
        prompt = f"Walk {first} {steps[0]}, {second} {steps[1]}\nBack:"
        yield prompt, f" {_OPPOSITES[second]} {_OPPOSITES[first]}"


def _generate_flights() -> Iterator[Pair]:
    for color, animal, (country, capital) in product(_COLORS, _ANIMALS, _CAPITALS.items()):
        yield f"The {color} {animal} flew to {country}\nTag:", f" {capital} {color} {animal}"


_TASKS: dict[str, tuple[str, Callable[[], Iterator[Pair]]]] = {
    "orders": ("reverse an order and write its amount as a digit", _generate_orders),
    "returns": ("reverse a walk and turn each direction around", _generate_returns),
    "flights": ("name the capital of the country, then the traveller", _generate_flights),
}
TASK_NAMES = tuple(_TASKS)


def make_task(name: str, *, train_rows: int = 400, test_rows: int = 48, seed: int = 0) -> Task:
    """Return a sample of one of `TASK_NAMES`, in which no prompt occurs twice."""
    if name not in _TASKS:
        raise DataError(f"unknown task {name!r}; the built-in tasks are {', '.join(TASK_NAMES)}")
    description, generate = _TASKS[name]
    rows = [{"prompt": prompt, "completion": completion} for prompt, completion in generate()]
    if min(train_rows, test_rows) < 1 or train_rows + test_rows > len(rows):
        raise DataError(f"the {len(rows)} rows of {name} cannot be split into {train_rows=} and {test_rows=}")
    random.Random(f"{name} {seed}").shuffle(rows)
    return Task(name, description, rows[test_rows : test_rows + train_rows], rows[:test_rows])
