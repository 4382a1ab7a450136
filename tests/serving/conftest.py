from types import SimpleNamespace

import pytest

from tests.serving.support import save_adapters


@pytest.fixture(scope="session")
def adapters(tmp_path_factory):
    directory = tmp_path_factory.mktemp("adapters")
    model, tokenizer = save_adapters(directory)
    return SimpleNamespace(directory=directory, model=model, tokenizer=tokenizer)
