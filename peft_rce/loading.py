"""Load models, adapters and tokenizers from a directory or a Hub id."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from peft import PeftConfig, PeftModel, load_peft_weights
from peft.utils import CONFIG_NAME
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from .concepts.library import Library
from .utils.hashing import hash_file, hash_value
from .utils.location import LoadError, Location, Name, OfflineError, find_adapter_weights
from .utils.output import RECORD_NAME

logger = logging.getLogger(__name__)

_MODEL_CONFIG_NAME = "config.json"
# The key of an embedding matrix that is unwrapped, a LoRA target, or wrapped for `trainable_token_indices`.
_EMBEDDING_KEY_SUFFIXES = ("weight", "base_layer.weight", "token_adapter.base_layer.weight")
# The files that the loaders read. Cards, logs and data in the same directory do not affect a result.
_LOADED_FILE_PATTERNS = (
    *("*.safetensors", "*model*.bin", "*.index.json", "config.json", "*_config.json", "chat_template.*"),
    *("tokenizer.*", "vocab.*", "merges.txt", "special_tokens_map.json", "added_tokens.json", "*.model", "*.tiktoken"),
)


@contextmanager
def _wrap_load_errors(description: str) -> Iterator[None]:
    """Convert the errors of the Hub client, safetensors and torch, which share no base class, to `LoadError`."""
    try:
        yield
    except LoadError:
        raise
    except Exception as error:
        raise LoadError(f"cannot load {description}: {error}") from error


def _resolve_location(name: Name, revision: str | None = None) -> tuple[Location, bool]:
    """Return the pinned location of a model or an adapter, and whether it is an adapter."""
    location = Location.resolve_name(name)
    if location.is_remote and revision:
        location = Location.resolve_name(name, revision=revision)
    try:
        if adapter := location.pin_revision(CONFIG_NAME):
            return adapter, True
    except OfflineError:
        # The cache of a base model need not record that it has no adapter config.
        with suppress(OfflineError):
            if model := location.pin_revision(_MODEL_CONFIG_NAME):
                return model, False
        raise
    if model := location.pin_revision(_MODEL_CONFIG_NAME):
        return model, False
    raise LoadError(f"{location.name} contains no model or adapter: it has no {_MODEL_CONFIG_NAME} or {CONFIG_NAME}")


def is_adapter(name: Name) -> bool:
    """Return whether the directory or Hub id `name` is an adapter rather than a base model."""
    return _resolve_location(name)[1]


def hash_contents(location: Location) -> str:
    """Return a digest that changes with the weights, the config or the tokenizer at a pinned `location`."""
    if location.is_remote:
        return hash_value(location.revision)
    paths = {path for pattern in _LOADED_FILE_PATTERNS for path in Path(location.name).glob(pattern) if path.is_file()}
    return hash_value({path.name: hash_file(path) for path in paths})


def get_default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def get_default_dtype(device: torch.device) -> torch.dtype:
    """Return the dtype in which commands load a model. Scores near a threshold depend on it."""
    has_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bfloat16 else torch.float32


def get_context_length(config: PreTrainedConfig) -> int | None:
    """Return the maximum sequence length of a model, or None if its `config` states none."""
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def warn_without_encoder(library: Library) -> None:
    """Log a warning if `library` has no sentence encoder, so that its strictness has no effect."""
    if library.space is None or library.space.encoder is None:
        logger.warning("the strictness changes no route, because this library has no sentence encoder")


@dataclass(frozen=True)
class ModelSource:
    """A base model and an optional adapter. A Hub repository is pinned to one commit, and no weights are read yet."""

    base: Location
    adapter: Location | None = None

    @classmethod
    def from_names(cls, model: Name | None = None, adapter: Name | None = None) -> "ModelSource":
        """Resolve a base model and an optional adapter. `model` defaults to the one in the adapter's config."""
        adapter_location = revision = None
        if adapter is not None:
            if (adapter_location := Location.resolve_name(adapter).pin_revision(CONFIG_NAME)) is None:
                raise LoadError(f"{adapter} is not an adapter: it has no {CONFIG_NAME}")
            with _wrap_load_errors(f"the adapter {adapter}"):
                config = PeftConfig.from_pretrained(adapter_location.name, revision=adapter_location.revision)
            if not model:
                model, revision = config.base_model_name_or_path, config.revision
        if not model:
            raise LoadError("no base model is named; pass one with --model")
        base_location, base_is_adapter = _resolve_location(model, revision)
        if base_is_adapter:
            raise LoadError(f"{model} is an adapter, not a base model; to train it further, pass it to --from")
        return cls(base_location, adapter_location)

    @classmethod
    def from_model_or_adapter(cls, name: Name, base: Name | None = None) -> "ModelSource":
        """Resolve `name`, which is an adapter or a base model. `base` replaces the model in an adapter's config."""
        return cls.from_names(base, name) if base is not None or is_adapter(name) else cls.from_names(name)

    def has_adapter_tokenizer(self) -> bool:
        return self.adapter is not None and self.adapter.find_file("tokenizer_config.json") is not None

    def load_tokenizer(self) -> PreTrainedTokenizerBase:
        """Return the tokenizer that was saved with the adapter, or else that of the base model."""
        location = self.adapter if self.adapter and self.has_adapter_tokenizer() else self.base
        with _wrap_load_errors(f"the tokenizer of {location.name}"):
            tokenizer = AutoTokenizer.from_pretrained(location.name, revision=location.revision)
        if not tokenizer("a", add_special_tokens=False)["input_ids"]:
            raise LoadError(f"{location.name} has no tokenizer files")
        return tokenizer

    def clamp_length(self, length: int) -> int:
        """Return the minimum of `length` and the model's context length."""
        with _wrap_load_errors(f"the model {self.base.name}"):
            config = AutoConfig.from_pretrained(self.base.name, revision=self.base.revision)
        return min(length, get_context_length(config) or length)

    def is_trained_on_chat(self) -> bool:
        """Return whether the adapter's last `train` run used conversations, so that prompts need the chat template."""
        path = self.adapter.find_file(RECORD_NAME) if self.adapter else None
        with _wrap_load_errors(str(path)):
            return path is not None and json.loads(path.read_text(encoding="utf-8")).get("chat") is True

    def warn_on_chat_mismatch(self, *, is_chat: bool) -> None:
        """Log a warning if the adapter was trained on conversations and `is_chat` is false."""
        if not is_chat and self.is_trained_on_chat():
            logger.warning(
                "the adapter was last trained on conversations; pass --chat to render these rows with its chat template"
            )

    def load_embeddings(self, model: PreTrainedModel) -> dict[str, Tensor]:
        """Return the input and output embeddings that were saved with the adapter, by module name in `model`."""
        if self.adapter is None:
            return {}
        with _wrap_load_errors(f"the adapter {self.adapter.name}"):
            weights = load_peft_weights(str(find_adapter_weights(self.adapter).parent), device="cpu")
        modules = (model.get_input_embeddings(), model.get_output_embeddings())
        return {
            name: weights[key]
            for name, module in model.named_modules()
            if module in modules
            for suffix in _EMBEDDING_KEY_SUFFIXES
            if (key := f"base_model.model.{name}.{suffix}") in weights
        }

    def load_model(self, *, trainable: bool = False, device: torch.device | None = None) -> PreTrainedModel | PeftModel:
        """Return the model with its adapter and the adapter's embeddings, in evaluation mode, or raise `LoadError`."""
        device = device or get_default_device()
        with _wrap_load_errors(f"the model {self.base.name}"):
            model = AutoModelForCausalLM.from_pretrained(
                self.base.name, revision=self.base.revision, dtype=get_default_dtype(device)
            )
        if self.adapter is None:
            return model.to(device).eval()
        with _wrap_load_errors(f"the adapter {self.adapter.name}"):
            self._resize_embeddings(model)
            directory = str(find_adapter_weights(self.adapter).parent)
            model = PeftModel.from_pretrained(
                model.to(device), directory, is_trainable=trainable, torch_device=str(device)
            )
        return model.eval()

    def load_for_inference(self, strictness: float | None = None) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
        """Return the model and the tokenizer. With `strictness` None, an adapter keeps its saved value."""
        tokenizer, model = self.load_tokenizer(), self.load_model()
        concepts = getattr(model, "concepts", None)
        if concepts is not None and concepts.library.space is not None and concepts.library.space.encoder:
            concepts.use_tokenizer(tokenizer)
        if strictness is not None:
            if concepts is None:
                raise ValueError(f"--strictness needs an RCE adapter, but got {(self.adapter or self.base).name}")
            warn_without_encoder(concepts.library)
            concepts.strictness = strictness
        return model, tokenizer

    def _resize_embeddings(self, model: PreTrainedModel) -> None:
        """Resize the vocabulary of `model` to that of the adapter's embeddings, or else of its tokenizer."""
        base_size = model.get_input_embeddings().weight.shape[0]
        embeddings = self.load_embeddings(model)
        if embeddings:
            size = len(next(iter(embeddings.values())))
        else:
            size = max(base_size, len(self.load_tokenizer())) if self.has_adapter_tokenizer() else base_size
        if size == base_size:
            return
        if not embeddings:
            logger.warning(
                "the adapter's tokenizer has %d tokens and the base model has %d, but no embedding matrix was saved; "
                "rows that the adapter does not define are initialized to the mean",
                size,
                base_size,
            )
        # New rows are sampled, and must be equal in every process.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            model.resize_token_embeddings(size)
