"""`peft-rce serve`."""

import logging
import os
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from ipaddress import ip_address
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from . import options
from .console import show_progress

if TYPE_CHECKING:
    from ..loading import ModelSource

logger = logging.getLogger(__name__)

_REQUIRED_MODULES = ("llguidance", "prometheus_client", "pydantic", "starlette", "uvicorn")


def serve_adapters(
    adapters: Annotated[
        list[str],
        Argument(metavar="ADAPTER...", help="Adapters of one base model, or a base model: directories or Hub ids."),
    ],
    host: Annotated[str, Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="The port, or 0 for any free one.")] = 8000,
    names: Annotated[
        list[str] | None,
        Option("--name", metavar="NAME", help="The model name in requests, once for each adapter.  [default: ADAPTER]"),
    ] = None,
    api_key: Annotated[
        str | None, Option(metavar="KEY", envvar="PEFT_RCE_API_KEY", help="Require this bearer token.")
    ] = None,
    cors_origins: Annotated[
        list[str] | None,
        Option("--cors-origin", metavar="URL", help="Allow web pages of this origin, or * for all. May be repeated."),
    ] = None,
    cache_tokens: Annotated[
        int | None,
        Option(min=64, metavar="N", help="The capacity of the KV cache.  [default: 16384, or what fits on a GPU]"),
    ] = None,
    backend: Annotated[
        str | None, Option(metavar="URL", help="Only route, and let this vLLM or llama.cpp server generate.")
    ] = None,
    backend_api_key: Annotated[
        str | None, Option(metavar="KEY", envvar="PEFT_RCE_BACKEND_API_KEY", help="The backend's bearer token.")
    ] = None,
    backend_timeout: Annotated[
        float, Option(min=0.1, metavar="SECONDS", help="The longest wait for data from the backend.")
    ] = 120.0,
    model: options.BaseOverride = None,
) -> None:
    """Serve adapters through the OpenAI API, and reload each when its files change."""
    if missing := [module for module in _REQUIRED_MODULES if find_spec(module) is None]:
        raise ValueError(f"`serve` needs {', '.join(missing)}; in peft_rce's directory, run pip install '.[serve]'")
    if "" in (api_key, os.environ.get("PEFT_RCE_API_KEY")):
        raise ValueError("the API key is empty; to serve without one, omit --api-key and unset PEFT_RCE_API_KEY")
    names = names or adapters
    if len(set(names)) != len(names) or len(names) != len(adapters):
        raise ValueError(f"each of the {len(adapters)} adapters needs its own --name, but got {', '.join(names)}")
    from ..serving.app import bind_socket, create_app, run_service
    from ..serving.backend import Backend
    from ..serving.gateway import GatewayService
    from ..serving.server import ModelService
    from ..serving.service import Service

    with bind_socket(host, port) as listener:
        if api_key is None and not ip_address(listener.getsockname()[0]).is_loopback:
            logger.warning("anyone who can reach %s can use the model; set --api-key or PEFT_RCE_API_KEY", host)
        with show_progress():
            sources = {name: _resolve_source(adapter, model) for name, adapter in zip(names, adapters, strict=True)}
            service: Service = (
                ModelService(sources, cache_tokens)
                if backend is None
                else GatewayService(sources, Backend(backend, backend_api_key, backend_timeout), cache_tokens)
            )
        with suppress(KeyboardInterrupt):
            run_service(service, create_app(service, api_key, cors_origins or ()), listener)


def _resolve_source(name: str, base: str | None) -> "ModelSource":
    from ..loading import ModelSource

    source = ModelSource.from_model_or_adapter(name, base)
    if source.adapter is None or source.adapter.is_remote:
        return source
    # A symbolic link stays unresolved, so that pointing it at a new directory deploys that version.
    return replace(source, adapter=replace(source.adapter, name=os.path.abspath(os.path.expanduser(name))))
