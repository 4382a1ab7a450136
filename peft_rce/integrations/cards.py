"""The card under `Trainer` and TRL's trainers, each of which overwrites README.md with its own."""

import inspect
import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from huggingface_hub import get_full_repo_name
from peft import PeftModel
from transformers import PreTrainedModel, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..modeling import upstream
from ..sharing.card import CARD_NAME, Card
from ..sharing.files import Token
from ..sharing.hub import download_card, merge_cards
from ..sharing.staging import stage_files
from ..tuner.model import concepts_of
from .saving import Method, get_base_model_name, get_rce_configs

if TYPE_CHECKING:
    from transformers import Trainer

logger = logging.getLogger(__name__)

# Trainers upload nothing that begins with an underscore.
_FETCHED_NAME = "_published_card.md"
_patches: WeakSet[Method] = WeakSet()


class CardCallback(TrainerCallback):
    """A default callback of `Trainer` that preserves the model card. It ignores a model with no RCE adapter."""

    def on_init_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, model: object = None, **_: object
    ) -> None:
        if get_rce_configs(model):
            # A callback does not receive its trainer, but the trainer's class is defined by now.
            from transformers import Trainer

            _patch_method(Trainer, "create_model_card", _create_model_card)
            _patch_method(Trainer, "push_to_hub", _push_to_hub)
            if args.push_to_hub and args.hub_strategy in ("checkpoint", "all_checkpoints"):
                logger.warning(
                    "`hub_strategy=%r` uploads the optimizer's state, which contains the pooled states of individual "
                    "training prompts; keep the repository private, or use `hub_strategy='every_save'`",
                    getattr(args.hub_strategy, "value", args.hub_strategy),
                )

    def on_push_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, model: object = None, **_: object
    ) -> None:
        """Checkpoints are pushed with no call of `push_to_hub`."""
        if args.push_to_hub and state.is_world_process_zero and get_rce_configs(model):
            _fetch_card(model, args, None, args.hub_revision, args.hub_token)


def _patch_method(trainer_class: type["Trainer"], name: str, wrapper: Method) -> None:
    method = vars(trainer_class).get(name)
    if inspect.isfunction(method) and method not in _patches:
        upstream.wrap_method(trainer_class, name, wrapper)
        _patches.add(vars(trainer_class)[name])
    for subclass in trainer_class.__subclasses__():
        _patch_method(subclass, name, wrapper)


def _get_rce_model(trainer: "Trainer") -> PeftModel | PreTrainedModel | None:
    """Return the model, if this process writes its card and it has an RCE adapter."""
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    return model if get_rce_configs(model) and trainer.is_world_process_zero() else None


def _create_model_card(create: Method, /, self: "Trainer", *args: object, **kwargs: object) -> object:
    if (model := _get_rce_model(self)) is None:
        return create(self, *args, **kwargs)
    path = Path(self.args.output_dir, CARD_NAME)
    card = Card.from_file(path)
    # Finding PEFT's metadata there, `Trainer` would call a method that only `PeftModel` has.
    path.unlink(missing_ok=True)
    try:
        result = create(self, *args, **kwargs)
        written = Card.from_file(path)
        training_text = "\n\n".join(filter(None, (written.text, written.training)))
        card = Card(written.data, training=training_text).merge_earlier(card)
    finally:
        _write_card(card, model, path.parent, self.hub_model_id)
    return result


def _push_to_hub(push: Method, /, self: "Trainer", *args: object, **kwargs: Any) -> object:
    """`on_push_begin` does not receive this method's `token` and `revision`."""
    if (model := _get_rce_model(self)) is not None:
        arguments = inspect.signature(push).bind(self, *args, **kwargs).arguments | kwargs
        token = self.args.hub_token if arguments.get("token") is None else arguments["token"]
        _fetch_card(model, self.args, self.hub_model_id, arguments.get("revision") or self.args.hub_revision, token)
    return push(self, *args, **kwargs)


def _fetch_card(
    model: PeftModel | PreTrainedModel, args: TrainingArguments, repo_id: str | None, revision: str | None, token: Token
) -> None:
    """A trainer uploads its directory unchanged, so text that was edited on the Hub must be copied into it."""
    directory = Path(args.output_dir)
    repo_id = repo_id or args.hub_model_id or directory.absolute().name
    repo_id = repo_id if "/" in repo_id else get_full_repo_name(repo_id, token=token)
    card, published = Card.from_file(directory / CARD_NAME), download_card(repo_id, CARD_NAME, revision, token)
    if published.text and card.text == Card.from_file(directory / _FETCHED_NAME).text:
        # This text came from the Hub and was not edited here, so the published text is newer.
        card = replace(card, text="")
    card = merge_cards(card, published, repo_id)
    _write_card(card, model, directory, repo_id)
    if card.text and card.text == published.text:
        published.write_file(directory / _FETCHED_NAME)


def _write_card(card: Card, model: PeftModel | PreTrainedModel, directory: Path, repo_id: str | None) -> None:
    has_subfolders = isinstance(model, PeftModel)
    libraries = {
        name if has_subfolders and name != "default" else "": concepts_of(model, name).library
        for name in get_rce_configs(model)
    }
    with stage_files(directory) as staging_directory:
        card.describe_libraries(libraries, get_base_model_name(model), repo_id).write_file(
            staging_directory / CARD_NAME
        )
