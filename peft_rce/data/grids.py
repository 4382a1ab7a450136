"""Augmentations of grids that preserve a task's rule, for `model.concepts.require_invariance`.

A grid is two or more equally long lines of digits, with or without spaces between them, or a JSON list of rows. Each
augmentation takes a prompt, a completion and a random generator, and returns the new prompt and completion. It raises
`ValueError` if the prompt contains no grid.
"""

import json
import random
import re
from collections import Counter
from collections.abc import Callable

Grid = list[list[int]]

_JSON_ROW = r"\[\d(?:, ?\d)*\]"
_GRID = re.compile(rf"\[{_JSON_ROW}(?:, ?{_JSON_ROW})*\]|(?<![\w.])\d(?: ?\d)*(?:\n\d(?: ?\d)*)+(?![\w.])")
_DISTRACTOR_COUNT = 2


def permute_colours(prompt: str, completion: str, rng: random.Random) -> tuple[str, str]:
    """Apply one random permutation of the colors 1 to 9 to every grid."""
    colors = [0, *rng.sample(range(1, 10), 9)]
    return _transform_grids(prompt, completion, lambda grid: [[colors[cell] for cell in row] for row in grid])


def rotate(prompt: str, completion: str, rng: random.Random) -> tuple[str, str]:
    """Rotate every grid by the same random angle of 90, 180 or 270 degrees."""
    rotation_count = rng.randint(1, 3)

    def rotate_grid(grid: Grid) -> Grid:
        for _ in range(rotation_count):
            grid = [list(row) for row in zip(*reversed(grid), strict=True)]
        return grid

    return _transform_grids(prompt, completion, rotate_grid)


def add_distractors(prompt: str, completion: str, rng: random.Random) -> tuple[str, str]:
    """Set random background cells of the prompt to an unused color. The background is the most common color."""
    used = {cell for text in (prompt, completion) for grid in find_grids(text) for row in grid for cell in row}
    counts = Counter(cell for grid in find_grids(prompt) for row in grid for cell in row)
    background = max(counts, key=counts.__getitem__, default=0)
    color = rng.choice(sorted(set(range(10)) - used) or [background])

    def add_cells(grid: Grid) -> Grid:
        empty = [(y, x) for y, row in enumerate(grid) for x, cell in enumerate(row) if cell == background]
        positions = rng.sample(empty, min(_DISTRACTOR_COUNT, len(empty)))
        return [[color if (y, x) in positions else cell for x, cell in enumerate(row)] for y, row in enumerate(grid)]

    return _transform_grids(prompt, "", add_cells)[0], completion


def find_grids(text: str) -> list[Grid]:
    return [grid for match in _GRID.findall(text) if (grid := _parse_grid(match))]


def _parse_grid(text: str) -> Grid | None:
    grid = json.loads(text) if text[0] == "[" else [list(map(int, line.replace(" ", ""))) for line in text.split("\n")]
    return grid if len({len(row) for row in grid}) == 1 else None


def _transform_grids(prompt: str, completion: str, transform: Callable[[Grid], Grid]) -> tuple[str, str]:
    if not find_grids(prompt):
        raise ValueError(
            f"`prompt` contains no grid (equally long lines of digits, or a JSON list of rows): {prompt!r:.40}"
        )

    def replace_grid(match: re.Match[str]) -> str:
        text, separator = match[0], " " if " " in match[0] else ""
        if (grid := _parse_grid(text)) is None:
            return text
        if text[0] == "[":
            return json.dumps(transform(grid), separators=(f",{separator}", ":"))
        return "\n".join(separator.join(map(str, row)) for row in transform(grid))

    return _GRID.sub(replace_grid, prompt), _GRID.sub(replace_grid, completion)
