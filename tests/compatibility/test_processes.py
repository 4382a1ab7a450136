"""Two CPU processes: DDP, FSDP2 and `accelerate launch`."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from tests.compatibility.support import (
    assert_same_tensors,
    compute_adapted_logits,
    create_batches,
    create_trainer,
    get_library_state,
    list_event_kinds,
    load_adapter,
)
from tests.learning import compute_accuracy, compute_logits, create_optimizer, create_rce_model, run_steps
from tests.tiny import create_tiny_tokenizer

ROOT = Path(__file__).parents[2]
TIMEOUT_SECONDS = 400


def create_environment():
    """Return the environment without the variables that earlier trainers have set."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("ACCELERATE_", "FSDP_"))}
    return kept | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(scope="module")
def ranks(saved, tmp_path_factory):
    directory, single_process = tmp_path_factory.mktemp("ranks"), create_rce_model()
    create_trainer(single_process, create_batches(10, 10), directory, save_strategy="steps", save_steps=5).train()
    # FSDP allows no pass during the optimizer's step, so the step that spawns the second candidate is dropped.
    with patch("peft_rce.evolution.engine.recompute_gradient", return_value=False):
        create_trainer(without_replay := create_rce_model(), create_batches(10, 10), directory / "reference").train()
    command = [sys.executable, "-m", "tests.compatibility.two_ranks", directory, saved.one]
    subprocess.run(command, cwd=ROOT, env=create_environment(), check=True, timeout=TIMEOUT_SECONDS)

    def load_results(name):
        both = [torch.load(directory / f"{name}-{rank}.pt", weights_only=False) for rank in range(2)]
        for result in both:
            if isinstance(result, Exception):
                raise result
        return both

    return SimpleNamespace(
        load_results=load_results, directory=directory, single_process=single_process, without_replay=without_replay
    )


def restore_model(first, second):
    """Return a model in this process with the library that both ranks must have."""
    assert_same_tensors(first["library"], second["library"])
    model = create_rce_model()
    model.concepts.adapter.load_state_dict(first["library"])
    for rank in (first, second):
        torch.testing.assert_close(compute_adapted_logits(model), rank["logits"], atol=1e-4, rtol=0)
    return model


def test_a_new_process_resumes_exactly_with_a_spawn_on_each_side(ranks):
    resumed = restore_model(*ranks.load_results("new process"))
    assert [event.step < 5 for event in resumed.concepts.events if event.kind == "spawn"] == [True, False]
    assert_same_tensors(get_library_state(resumed), get_library_state(ranks.single_process))


@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_ranks_agree_when_only_one_has_a_high_loss(ranks, kind):
    model = restore_model(*ranks.load_results(f"{kind} uneven"))
    assert list_event_kinds(model).count("spawn") == 2
    assert min(compute_accuracy(model, 0), compute_accuracy(model, 1)) > 0.9


@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_two_ranks_match_one_process_and_both_drop_a_nan_step(ranks, kind):
    model, single_process = restore_model(*ranks.load_results(f"{kind} halves")), create_rce_model()
    run_steps(single_process, create_optimizer(single_process), create_batches(10))
    torch.testing.assert_close(compute_adapted_logits(model), compute_adapted_logits(single_process), atol=0.02, rtol=0)
    assert [(c.rows, c.steps) for c in model.concepts] == [(c.rows, c.steps) for c in single_process.concepts]


def test_a_custom_loss_needs_no_labels(ranks):
    replicated, sharded = (restore_model(*ranks.load_results(f"{kind} no labels")) for kind in ("ddp", "fsdp2"))
    torch.testing.assert_close(compute_adapted_logits(sharded), compute_adapted_logits(replicated), atol=0.02, rtol=0)


@pytest.mark.parametrize("kind", ["ddp", "fsdp2", "low_memory"])
def test_trainer_resumes_exactly_and_its_save_loads_in_one_process(ranks, kind):
    first, second = ranks.load_results(f"{kind} trainer")
    uninterrupted, resumed = (restore_model(first[name], second[name]) for name in ("uninterrupted", "resumed"))
    assert_same_tensors(get_library_state(resumed), get_library_state(uninterrupted))
    assert_same_tensors(
        get_library_state(load_adapter(ranks.directory / kind / "uninterrupted")), get_library_state(uninterrupted)
    )
    expected = compute_adapted_logits(ranks.single_process if kind == "ddp" else ranks.without_replay)
    torch.testing.assert_close(compute_adapted_logits(uninterrupted), expected, atol=0.05, rtol=0)


@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_sft_trainer_learns(ranks, kind):
    assert compute_accuracy(restore_model(*ranks.load_results(f"{kind} sft")), 0) > 0.8


def test_fsdp2_restores_the_best_step(ranks):
    best, last = (load_adapter(ranks.directory / "best" / f"checkpoint-{step}") for step in (10, 20))
    assert (len(best.concepts), len(last.concepts)) == (1, 2)
    assert torch.equal(
        compute_adapted_logits(restore_model(*ranks.load_results("fsdp2 best step"))), compute_adapted_logits(best)
    )


def test_fsdp2_trains_and_resumes_the_papers_shared_weights(ranks):
    model = load_adapter(ranks.directory / "paper" / "uninterrupted")
    for rank in ranks.load_results("fsdp2 paper"):
        torch.testing.assert_close(rank["uninterrupted"]["logits"], compute_adapted_logits(model), atol=1e-4, rtol=0)
        assert_same_tensors(rank["resumed"]["library"], get_library_state(model))


def test_each_rank_adapts_independently(ranks):
    assert ranks.load_results("adapt") == [[(1, 2)], [(1, 3)]]


@pytest.mark.parametrize(("name", "message"), [("fsdp1", "under FSDP1"), ("sharded checkpoints", "FULL_STATE_DICT")])
def test_an_unsupported_setup_is_rejected_on_every_rank(ranks, name, message):
    assert [message in result for result in ranks.load_results(name)] == [True, True]
    assert not list(ranks.directory.glob("shards/checkpoint-*"))


def test_accelerate_launch_runs_the_command(saved, tmp_path):
    rows = [{"prompt": f"Question: {'one ' * count}walk north", "completion": " red"} for count in range(16)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    # With no GPU to see, the launcher for several GPUs starts processes on the CPU.
    launch = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2", f"--main_process_port={port}"]
    files = [f"--model={saved.base}", f"--data={tmp_path / 'rows.jsonl'}", f"--out={tmp_path / 'out'}"]
    train = ["-m", "peft_rce.cli", "train", *files, "--epochs=8", "--batch-size=4", "--learning-rate=0.01"]
    command = [sys.executable, *launch, *train]
    process = subprocess.run(
        command, cwd=ROOT, env=create_environment(), capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("after 16 steps") == 1
    model, tokenizer = load_adapter(tmp_path / "out"), create_tiny_tokenizer()
    assert [concept.rows for concept in model.concepts] == [16]
    ids = torch.tensor([tokenizer(rows[3]["prompt"])["input_ids"]])
    assert tokenizer.decode(compute_logits(model, ids)[0, -1].argmax()) == " red"
