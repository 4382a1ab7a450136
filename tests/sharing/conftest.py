import socket
import threading

import pytest
from huggingface_hub import constants, hf_api
from transformers.utils.hub import hf_api as transformers_api

from tests.learning import create_rce_model, train_task
from tests.sharing.hub_server import Hub


@pytest.fixture(scope="package")
def trained(tmp_path_factory):
    """Directories of three libraries that were trained separately, on tasks 0, 1 and 2. Tests only read them."""
    root = tmp_path_factory.mktemp("trained")
    for task in range(3):
        model = train_task(create_rce_model(), task)
        (concept,) = model.concepts
        model.concepts.rename(concept.id, f"task {task}")
        model.save_pretrained(root / str(task))
    return [root / str(task) for task in range(3)]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """An empty Hub. The real client talks to it and to nothing else, with its own cache and no stored token."""
    server, resolve = Hub(), socket.getaddrinfo

    def resolve_loopback_only(host, *others, **options):
        assert host == "127.0.0.1", f"a test tried to reach {host}"
        return resolve(host, *others, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_only)
    # The client reads its environment once, on import.
    for name, value in {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub-cache"),
        "HF_TOKEN_PATH": str(tmp_path / "no-token"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_ETAG_TIMEOUT": constants.DEFAULT_ETAG_TIMEOUT,
        "HF_HUB_DISABLE_XET": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    for api in (hf_api.api, transformers_api()):
        monkeypatch.setattr(api, "endpoint", server.url)
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
