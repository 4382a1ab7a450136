import pytest

from tests.editing.facts import ROWS, TOKENIZER, create_model


@pytest.fixture(scope="session")
def taught_library():
    model = create_model()
    added = model.add_facts(ROWS, TOKENIZER)
    assert (added.not_learned, added.collisions) == ([], [])
    return model.concepts.library, list(added)


@pytest.fixture
def model(taught_library):
    """A model with the facts of `ROWS`."""
    model = create_model()
    model.concepts.adapter.engine.set_library(taught_library[0])
    return model


@pytest.fixture
def fact_ids(taught_library):
    return list(taught_library[1])
