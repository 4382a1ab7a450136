"""Recursive Concept Evolution as a PEFT tuner. Importing this package lets every PEFT loader read its adapters."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from wrapt import register_post_import_hook

from .integrations import require_tested_version

if TYPE_CHECKING:
    from .concepts.concept import Concept as Concept
    from .concepts.library import Event as Event
    from .concepts.serialization import AdapterError as AdapterError
    from .crystallization import crystallize as crystallize
    from .editing.facts import AddedFacts as AddedFacts
    from .sharing.exchange import combine as combine
    from .tuner.config import RCEConfig as RCEConfig
    from .tuner.facts import Fact as Fact
    from .tuner.layer import RCELayer as RCELayer
    from .tuner.model import RCEModel as RCEModel
    from .tuner.model import concepts_of as concepts_of
    from .tuner.model import facts_of as facts_of
    from .tuner.validation import SetupError as SetupError

# Importing torch and PEFT takes seconds, which would delay `--help`. Names are therefore imported lazily, and the tuner
# is registered when PEFT is imported.
_MODULE_BY_NAME = {
    "AdapterError": ".concepts.serialization",
    "AddedFacts": ".editing.facts",
    "Concept": ".concepts.concept",
    "Event": ".concepts.library",
    "Fact": ".tuner.facts",
    "RCEConfig": ".tuner.config",
    "RCELayer": ".tuner.layer",
    "RCEModel": ".tuner.model",
    "SetupError": ".tuner.validation",
    "combine": ".sharing.exchange",
    "concepts_of": ".tuner.model",
    "crystallize": ".crystallization",
    "facts_of": ".tuner.model",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> object:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_NAME[name], __name__), name)


def _import_registration() -> ModuleType:
    for package in ("transformers", "peft"):
        require_tested_version(package)
    return import_module(".integrations.registration", __name__)


register_post_import_hook(lambda _: _import_registration(), "peft")
register_post_import_hook(lambda module: _import_registration().register_callbacks(module), "transformers.trainer")
