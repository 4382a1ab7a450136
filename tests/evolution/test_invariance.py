import random

import pytest

from peft_rce.data import Collator, encode_rows
from peft_rce.data.grids import add_distractors, find_grids, permute_colours, rotate
from tests.learning import create_optimizer, create_rce_model, run_steps
from tests.tiny import create_tiny_tokenizer

WORDS = ["red", "green", "blue", "black", "white"]


def reorder(prompt, completion, chance):
    words = prompt.split()
    return " ".join([*chance.sample(words[:-1], len(words) - 1), words[-1]]), completion


def other_answer(prompt, completion, chance):
    return prompt, " north south east west"


def train_model(transformations, **settings):
    chance, tokenizer, model = random.Random(0), create_tiny_tokenizer(), create_rce_model(**settings)
    rows = [{"prompt": " ".join([*chance.choices(WORDS, k=4), "Answer:"]), "completion": " yes"} for _ in range(128)]
    examples = list(encode_rows(rows, tokenizer))
    model.concepts.use_tokenizer(tokenizer)
    model.concepts.require_invariance(transformations)
    return run_steps(model, create_optimizer(model), (Collator(tokenizer)(examples[at::16]) for at in range(16)))


def test_only_concepts_that_survive_the_transformations_are_admitted():
    assert len(train_model([reorder]).concepts) == 1
    fragile = train_model([other_answer]).concepts
    assert len(fragile) == 0
    assert "does not survive" in fragile.summary()
    assert len(train_model([other_answer], invariance=0).concepts) == 1


def test_a_bad_transformation_is_named():
    with pytest.raises(ValueError, match="must return a prompt and a completion"):
        train_model([lambda prompt, completion, chance: prompt])
    with pytest.raises(ValueError, match="use_tokenizer"):
        create_rce_model().concepts.require_invariance([reorder])
    with pytest.raises(ValueError, match="contains no grid"):
        rotate("12 and 13", "25", random.Random(0))


WRITERS = [
    str,
    lambda g: "\n".join("".join(map(str, r)) for r in g),
    lambda g: "\n".join(" ".join(map(str, r)) for r in g),
]


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("seed", range(5))
def test_grid_transformations_keep_the_rule(write, seed):
    chance = random.Random(seed)
    grid = [[8, 8, *chance.choices(range(6), k=2)] for _ in range(2)] + [[1, 2, 8, 8]]

    def rule(grid):
        return [row[::-1] for row in grid[::-1]]

    prompt, completion = f"Task 7. In:\n{write(grid)}\nOut:\n", write(rule(grid))
    for transformation in (permute_colours, rotate):
        asked, answer = transformation(prompt, completion, chance)
        assert asked.startswith("Task 7. In:\n")
        assert asked != prompt
        assert find_grids(answer) == [rule(find_grids(asked)[0])]
    asked, answer = add_distractors(prompt, completion, chance)
    cells = zip(sum(grid, []), sum(find_grids(asked)[0], []), strict=True)  # noqa: RUF017
    changed = [(old, new) for old, new in cells if old != new]
    assert answer == completion
    assert [old for old, _ in changed] == [8, 8]
    assert all(new not in row for _, new in changed for row in grid)
