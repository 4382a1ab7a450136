"""The two ranks of `test_processes`. They are forked after the imports, which take seconds, and run every scenario.

Each scenario saves its result or its traceback in the directory.
"""

import gc
import os
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import torch
from accelerate import Accelerator, DistributedType
from accelerate.state import AcceleratorState, PartialState
from peft import get_peft_model
from torch import distributed, multiprocessing
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer
from trl import SFTConfig, SFTTrainer

from peft_rce import RCEConfig, SetupError
from tests.compatibility.support import (
    PROBE_IDS,
    create_arguments,
    create_batches,
    create_dataset,
    create_trainer,
    get_library_state,
    load_adapter,
)
from tests.learning import (
    compute_logits,
    create_base_model,
    create_optimizer,
    create_rce_model,
    create_task_batch,
    run_steps,
)
from tests.tiny import create_tiny_tokenizer


def collect_results(model):
    return {"logits": compute_logits(model.eval(), PROBE_IDS), "library": get_library_state(model)}


def shard_model(model):
    for layer in model.get_decoder().layers:
        fully_shard(layer)
    return fully_shard(model)


def create_uneven_batches(rank):
    """Rank 0 has examples of a learned task, and sometimes no labels. Only rank 1 has a high loss."""
    batches = [create_task_batch(rank, 8, seed=step + 1) for step in range(24)]
    for step in (0, 2) if rank == 0 else ():
        batches[step]["labels"][:] = -100
    return [batch | {"num_items_in_batch": 16} for batch in batches]


def train_on_uneven_batches(rank, adapter, wrap):
    config = RCEConfig.from_pretrained(adapter)
    config.spawn_loss = 1.0
    model = load_adapter(adapter, is_trainable=True, config=config)
    wrapped = wrap(model)
    run_steps(wrapped, create_optimizer(model), create_uneven_batches(rank))
    return collect_results(model)


def train_on_half_batches(rank, wrap, *, labels=True):
    """Half of each batch. One more step has a loss of NaN on one rank only."""
    model = create_rce_model()
    wrapped, optimizer = wrap(model).train(), create_optimizer(model)
    batches = [(batch, 1.0) for batch in create_batches(10)]
    batches.insert(5, (create_task_batch(3, 8), torch.nan if rank else 1.0))
    for batch, factor in batches:
        ids, targets = (batch[name].chunk(2)[rank] for name in ("input_ids", "labels"))
        logits = wrapped(input_ids=ids, **{"labels": targets} if labels else {}).logits
        (factor * functional.cross_entropy(logits[:, :-1].flatten(0, 1), targets[:, 1:].flatten())).backward()
        optimizer.step()
        optimizer.zero_grad()
    return collect_results(model)


class ShardingMixin:
    """accelerate turns FSDP on only where it sees GPUs. The code that then runs works on any device."""

    def _build_accelerator_args(self, **options):
        AcceleratorState._reset_state(reset_partial_state=True)
        os.environ.pop("ACCELERATE_USE_FSDP", None)
        Accelerator(cpu=True)
        PartialState._shared_state.update(distributed_type=DistributedType.FSDP)
        AcceleratorState._shared_state.update(distributed_type=DistributedType.FSDP, fsdp_plugin=options["fsdp_plugin"])
        return super()._build_accelerator_args(**options)


class ShardingTrainer(ShardingMixin, Trainer):
    pass


class ShardingSFTTrainer(ShardingMixin, SFTTrainer):
    pass


def run_sft_trainer(directory, kind, **options):
    args = create_arguments(directory, SFTConfig, per_device_train_batch_size=4, **options)
    config, data = RCEConfig(task_type="CAUSAL_LM"), create_dataset(create_batches(20))
    trainer = kind(
        create_base_model(), args, train_dataset=data, processing_class=create_tiny_tokenizer(), peft_config=config
    )
    trainer.train()
    return collect_results(trainer.model)


def run_trainer(directory, fsdp=None, config=None, task_steps=(10, 10)):
    """Train without interruption, and then resume from a checkpoint inside the training of the first candidate."""
    results = {}
    for name, checkpoint in (("uninterrupted", None), ("resumed", str(directory / "checkpoint-5"))):
        options = {"per_device_train_batch_size": 4, "save_strategy": "no" if checkpoint else "steps", "save_steps": 5}
        options |= {} if fsdp is None else {"fsdp": True, "fsdp_config": dict(fsdp)}
        args, base = create_arguments(directory, **options), create_base_model()
        if fsdp and fsdp.get("cpu_ram_efficient_loading") and distributed.get_rank():
            for weight in base.parameters():
                weight.data.zero_()
        model = get_peft_model(base, config or RCEConfig(task_type="CAUSAL_LM"))
        trainer = (Trainer if fsdp is None else ShardingTrainer)(
            model, args, train_dataset=create_dataset(create_batches(*task_steps))
        )
        trainer.train(checkpoint)
        trainer.save_model(str(directory / name))
        results[name] = collect_results(model)
    return results


def restore_best_step(directory):
    model, scores = create_rce_model(), iter([1.0, 0.0])
    options = {"eval_strategy": "steps", "eval_steps": 10, "save_strategy": "steps", "save_steps": 10, "fsdp": True}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "score", "per_device_train_batch_size": 4}
    data = {"train_dataset": create_dataset(create_batches(10, 10)), "eval_dataset": create_dataset(create_batches(2))}
    args = create_arguments(directory, **options, **best)
    ShardingTrainer(model, args, compute_metrics=lambda _: {"score": next(scores)}, **data).train()
    return collect_results(model)


def capture_setup_error(function):
    try:
        function()
    except SetupError as error:
        return str(error)
    return "no error"


def run_fsdp1():
    wrapped = FullyShardedDataParallel(create_rce_model(), device_id=torch.device("cpu"), use_orig_params=True)
    return capture_setup_error(lambda: wrapped.train()(**create_task_batch(0, 2)))


def adapt_locally(rank):
    """Each rank serves its own requests, and waits for no other."""
    model, rows = create_rce_model().eval(), [{"prompt": "the sky is", "completion": [" blue", " red"][rank]}]
    with model.adapt(rows, create_tiny_tokenizer(), steps=2 + rank) as adaptation:
        return [(concept.rows, concept.steps) for concept in adaptation.concepts]


def run_rank(rank, directory, adapter):
    torch.set_num_threads(1)

    def run_scenario(name, scenario):
        try:
            result = scenario()
        except Exception:
            result = RuntimeError(traceback.format_exc())
        torch.save(result, directory / f"{name}-{rank}.pt")

    def resume_in_new_process():
        create_trainer(model := create_rce_model(), create_batches(10, 10), directory / "single_process").train(
            str(directory / "checkpoint-5")
        )
        return collect_results(model)

    run_scenario("new process", resume_in_new_process)
    AcceleratorState._reset_state(reset_partial_state=True)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1")
    store = (directory / "store").as_uri()
    distributed.init_process_group("gloo", store, timedelta(seconds=45), world_size=2, rank=rank)
    PartialState(cpu=True)
    for name, wrap in (("ddp", DistributedDataParallel), ("fsdp2", shard_model)):
        run_scenario(f"{name} uneven", lambda wrap=wrap: train_on_uneven_batches(rank, adapter, wrap))
        run_scenario(f"{name} halves", lambda wrap=wrap: train_on_half_batches(rank, wrap))
        run_scenario(f"{name} no labels", lambda wrap=wrap: train_on_half_batches(rank, wrap, labels=False))
    run_scenario("adapt", lambda: adapt_locally(rank))
    run_scenario("fsdp1", run_fsdp1)
    run_scenario("ddp trainer", lambda: run_trainer(directory / "ddp"))
    run_scenario("ddp sft", lambda: run_sft_trainer(directory / "sft", SFTTrainer))
    run_scenario("fsdp2 sft", lambda: run_sft_trainer(directory / "sft", ShardingSFTTrainer, fsdp=True))
    run_scenario("fsdp2 trainer", lambda: run_trainer(directory / "fsdp2", {}))
    run_scenario("fsdp2 best step", lambda: restore_best_step(directory / "best"))
    paper = RCEConfig.paper(task_type="CAUSAL_LM", generator_width=16)
    run_scenario("fsdp2 paper", lambda: run_trainer(directory / "paper", {}, paper, task_steps=(5, 4)))
    low_memory = {"activation_checkpointing": True, "cpu_ram_efficient_loading": True}
    run_scenario("low_memory trainer", lambda: run_trainer(directory / "low_memory", low_memory))
    sharded_state = {"state_dict_type": "SHARDED_STATE_DICT"}
    run_scenario(
        "sharded checkpoints", lambda: capture_setup_error(lambda: run_trainer(directory / "shards", sharded_state))
    )
    distributed.destroy_process_group()


if __name__ == "__main__":
    gc.freeze()
    multiprocessing.start_processes(run_rank, (Path(sys.argv[1]), sys.argv[2]), nprocs=2, start_method="fork")
    gc.unfreeze()
