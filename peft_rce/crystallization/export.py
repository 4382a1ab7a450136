"""The result, and the LoRA that it saves: one rank, `lora_alpha == r`, and nothing that a server does not read."""

import json
import os
import warnings
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from peft import LoraConfig, PeftModel, inject_adapter_in_model, set_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.pytorch_utils import Conv1D

from ..concepts.library import Event, Library
from ..sharing.files import save_weights
from ..sharing.staging import stage_files
from ..tuner.model import concepts_of, find_layer
from .existing import CONCEPTS_KEY, PREFIX, check_compatibility, find_checkpoint_names
from .lora import Lora, get_max_rank, unwrap_module
from .report import CrystalReport

REPORT_NAME = "crystallization.json"
TEXT_MODEL_DIRECTORY = "text_model"
_CARD = """---
library_name: peft
{base}tags:
- lora
- peft_rce
---

# A LoRA crystallized from concepts

It is a stock PEFT LoRA, so `PeftModel.from_pretrained` loads it without peft_rce. It approximates the concepts below,
so do not load it together with a library that still contains them.

```
{report}
```
"""


@dataclass(frozen=True)
class Crystal:
    """A LoRA that approximates concepts.

    Attributes:
        lora: Its factors, by the names of the modules in the model that was crystallized.
        concepts: The ids of the concepts that it contains, including those of the LoRA that it was added to.
        report: Its measurements.
        base: The name or path of the base model.
        module_types: The class of each module that it changes.
        checkpoint_names: The names that differ in the base checkpoint's own architecture.
    """

    lora: Lora = field(repr=False)
    concepts: tuple[str, ...]
    report: CrystalReport
    base: str | None
    module_types: dict[str, type[nn.Module]] = field(repr=False)
    checkpoint_names: dict[str, str] = field(repr=False)

    @classmethod
    def from_model(
        cls, lora: Lora, concepts: tuple[str, ...], report: CrystalReport, model: PreTrainedModel
    ) -> "Crystal":
        module_types = {name: type(unwrap_module(model.get_submodule(name))) for name in lora}
        return cls(lora, concepts, report, model.name_or_path or None, module_types, find_checkpoint_names(model))

    def config(self) -> LoraConfig:
        """Return the config for the checkpoint's own architecture."""
        return LoraConfig(
            task_type="CAUSAL_LM",
            base_model_name_or_path=self.base,
            inference_mode=True,
            r=get_max_rank(self.lora),
            lora_alpha=get_max_rank(self.lora),
            target_modules=sorted(self.checkpoint_names.get(name, name) for name in self.lora),
            fan_in_fan_out=any(issubclass(module_type, Conv1D) for module_type in self.module_types.values()),
            auto_mapping={CONCEPTS_KEY: list(self.concepts)},
        )

    def state_dict(self) -> dict[str, Tensor]:
        """Return the factors under their keys in the saved file."""
        tensors, rank = {}, get_max_rank(self.lora)
        for name, factors in self.lora.items():
            leaf = "lora_embedding_{}" if issubclass(self.module_types[name], nn.Embedding) else "lora_{}.weight"
            for letter, factor in zip("AB", factors.pad_rank(rank), strict=True):
                tensors[f"{PREFIX}{self.checkpoint_names.get(name, name)}.{leaf.format(letter)}"] = factor.contiguous()
        return tensors

    def save_pretrained(
        self,
        path: str | os.PathLike[str],
        *,
        tokenizer: PreTrainedTokenizerBase | None = None,
        embeddings: Mapping[str, Tensor] | None = None,
    ) -> None:
        """Write the LoRA, its card and its report.

        Where `AutoModelForCausalLM` loads only the text model of a composite checkpoint, under other module names, the
        subdirectory `text_model` contains the same LoRA for that class.

        Args:
            path: A new or empty directory.
            tokenizer: A tokenizer to save with the LoRA, where it differs from that of the base model.
            embeddings: Embedding matrices by module name, where they differ from those of the base model.

        Raises:
            OutputError: If `path` is not empty.
        """
        with stage_files(Path(path).expanduser(), overwrite=False) as staging_directory:
            self._write_files(staging_directory, embeddings or {})
            if self.checkpoint_names:
                (directory := staging_directory / TEXT_MODEL_DIRECTORY).mkdir()
                replace(self, checkpoint_names={})._write_files(directory, embeddings or {})
            if tokenizer is not None:
                tokenizer.save_pretrained(staging_directory)

    def _write_files(self, directory: Path, embeddings: Mapping[str, Tensor]) -> None:
        tensors = self.state_dict()
        for name, weight in embeddings.items():
            suffix = ".base_layer.weight" if name in self.lora else ".weight"
            tensors[PREFIX + self.checkpoint_names.get(name, name) + suffix] = weight
        save_weights(tensors, directory)
        config = self.config()
        # PEFT keeps them as a set, whose order differs from run to run.
        config.target_modules = sorted(config.target_modules or ())
        config.save_pretrained(str(directory))
        (directory / REPORT_NAME).write_text(json.dumps(asdict(self.report), indent=2) + "\n", encoding="utf-8")
        # The Hub rejects a card whose base is a directory.
        base = f"base_model: {self.base}\n" if self.base and not os.path.exists(self.base) else ""
        (directory / "README.md").write_text(_CARD.format(base=base, report=self.report), encoding="utf-8")

    def replace_concepts(self, model: PeftModel | PreTrainedModel, adapter_name: str = "crystal") -> None:
        """Load the LoRA into a model in place of its concepts, and of any LoRA that is active.

        Other concepts and facts stay. The concepts and keys that the removed ones superseded do not apply again.

        Args:
            model: A model with an active RCE adapter.
            adapter_name: The name of the LoRA in `model`.

        Raises:
            ValueError: If the LoRA is for another model, or `adapter_name` is taken.
        """
        concepts = concepts_of(model)
        check_compatibility(self.lora, concepts.runner.decoder.model, "the crystal")
        crystal = replace(self, checkpoint_names={})
        attach_lora(concepts.runner.decoder.model, crystal.config(), crystal.state_dict(), adapter_name)
        engine = concepts.adapter.engine
        engine.finish_run()
        engine.set_library(_remove_crystallized(engine.library, self.concepts))


def _remove_crystallized(library: Library, ids: Collection[str]) -> Library:
    """Return `library` without `ids`. The LoRA has their behavior, so what they superseded stays inactive."""
    crystallized = [concept for concept in library.stored if concept.id in ids]
    replaced_ids = {id for concept in crystallized for id in concept.replaces}.difference(library.ids)
    result = library.remove_concepts(replaced_ids.union(ids))
    for concept in result.stored:
        # A key is inactive while any stored concept lists it, which can be its own concept.
        if indices := library.superseded.get(concept.id, set()) - result.superseded.get(concept.id, set()):
            own_indices = tuple(sorted(indices.union(concept.supersedes.get(concept.id, ()))))
            result = result.update_concept(replace(concept, supersedes={**concept.supersedes, concept.id: own_indices}))
    final_run = max([library.final_run, *(concept.run for concept in crystallized)])
    events = [Event("remove", library.steps, id, "a LoRA replaces it") for id in library.ids if id in ids]
    return replace(result, final_run=final_run).append_events(*events)


def attach_lora(model: PreTrainedModel, config: LoraConfig, tensors: dict[str, Tensor], name: str) -> None:
    """Make a LoRA the only active one. PEFT's own loaders would also switch the concepts off."""
    if name in getattr(model, "peft_config", ()):
        raise ValueError(f"the model already has an adapter named {name!r}; pass another `adapter_name`")
    layer: BaseTunerLayer = find_layer(model)[1]
    active, flags = layer.active_adapters, [(weight, weight.requires_grad) for weight in model.parameters()]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Already found a `peft_config`")
        inject_adapter_in_model(config, model, name)
    set_peft_model_state_dict(model, {key.removeprefix(PREFIX): tensor for key, tensor in tensors.items()}, name)
    for module in model.modules():
        if isinstance(module, LoraLayer):
            module.set_adapter(name, inference_mode=True)
            module.train(model.training)
    layer.set_adapter(active)
    for weight, flag in flags:
        weight.requires_grad_(flag)
