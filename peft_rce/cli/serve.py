"""`peft-rce serve`."""

import logging
import os
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from ipaddress import ip_address
from typing import Annotated

from typer import Option

from . import options
from .console import show_progress

logger = logging.getLogger(__name__)

_REQUIRED_MODULES = ("fastapi", "httpx2", "openai", "uvicorn")


def serve(
    adapter: options.Target,
    host: Annotated[str, Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="The port, or 0 for any free one.")] = 8000,
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="The model name in requests.  [default: ADAPTER]")
    ] = None,
    api_key: Annotated[
        str | None, Option(metavar="KEY", envvar="PEFT_RCE_API_KEY", help="Require this bearer token.")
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
    """Serve an adapter through the OpenAI API, and reload it when its files change."""
    if missing := [module for module in _REQUIRED_MODULES if find_spec(module) is None]:
        raise ValueError(f"`serve` needs {', '.join(missing)}; in peft_rce's directory, run pip install '.[serve]'")
    if "" in (api_key, os.environ.get("PEFT_RCE_API_KEY")):
        raise ValueError("the API key is empty; to serve without one, omit --api-key and unset PEFT_RCE_API_KEY")
    from ..loading import ModelSource
    from ..serving.app import Service, bind_socket, run_service
    from ..serving.backend import Backend
    from ..serving.gateway import GatewayService
    from ..serving.server import ModelService

    with bind_socket(host, port) as listener:
        if api_key is None and not ip_address(listener.getsockname()[0]).is_loopback:
            logger.warning("anyone who can reach %s can use the model; set --api-key or PEFT_RCE_API_KEY", host)
        with show_progress():
            source = ModelSource.from_model_or_adapter(adapter, model)
            if source.adapter is not None and not source.adapter.is_remote:
                # A symbolic link stays unresolved, so that pointing it at a new directory deploys that version.
                path = os.path.abspath(os.path.expanduser(adapter))
                source = replace(source, adapter=replace(source.adapter, name=path))
            service: Service = (
                ModelService(source, name or adapter, cache_tokens)
                if backend is None
                else GatewayService(source, name or adapter, Backend(backend, backend_api_key, backend_timeout))
            )
        with suppress(KeyboardInterrupt):
            run_service(service, listener, api_key)
