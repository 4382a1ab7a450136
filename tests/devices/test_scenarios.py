"""Training, facts, decoding, serving and crystallization in bfloat16, on the simulated device and on CUDA."""

from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel, get_peft_model

from peft_rce import RCEConfig, crystallize
from peft_rce.data import Collator
from peft_rce.editing import fact_training
from peft_rce.inspection import explain_prompt
from peft_rce.loading import ModelSource
from tests.chats import (
    TOKENIZER,
    add_facts,
    create_base,
    create_chat,
    create_row,
    create_task_rows,
    encode_examples,
    encode_ids,
)
from tests.crystallization.support import FAST_SETTINGS
from tests.devices.transfers import ASYNC_UPLOAD, READ, record_transfers
from tests.learning import compute_logits, create_optimizer, run_steps
from tests.modeling.test_continuous_batching import generate_batch
from tests.tiny import save_tiny_encoder

TASK_ROWS = create_task_rows("Sort", "AB")
FACT_ROW = create_row(create_chat("Who is the CEO of Norvik?"), "C", "ceo")
PROMPTS = {"concept": TASK_ROWS[0]["prompt"], "fact": FACT_ROW["prompt"], "unrelated": create_chat("8190 + 77 = $")}
ANSWERS = {"concept": TASK_ROWS[0]["completion"], "fact": FACT_ROW["completion"]}
MAX_TRAINING_TRANSFERS = 4
"""Blocking transfers of this package in a step that starts no concept and runs no additional pass."""


def create_device_base(device):
    return create_base().to(device, torch.bfloat16)


def create_model(device, **settings):
    model = get_peft_model(create_device_base(device), RCEConfig(task_type="CAUSAL_LM", **settings))
    model.concepts.use_tokenizer(TOKENIZER)
    return model


def load_model(directory, device):
    model = PeftModel.from_pretrained(create_device_base(device), directory, torch_device="cpu")
    model.concepts.use_tokenizer(TOKENIZER)
    return model


def create_batches(model, rows):
    examples = encode_examples(model, rows)
    batches = (Collator(TOKENIZER)(examples[start : start + 8]) for start in range(0, len(rows), 8))
    return [{name: tensor.to(model.device) for name, tensor in batch.items()} for batch in batches]


def generate_answer(model, prompt, **options):
    input_ids = encode_ids(model, prompt).to(model.device)
    return TOKENIZER.decode(model.generate(input_ids, max_new_tokens=2, **options)[0, input_ids.shape[1]].item())


def assert_answers(model, **options):
    assert {name: generate_answer(model, PROMPTS[name], **options) for name in ANSWERS} == ANSWERS


def select_blocking(transfers):
    """Return the transfers that wait for the device, without those that transformers makes for any model."""
    return [t for t in transfers if t.kind != ASYNC_UPLOAD and not t.caller.startswith("transformers.")]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return str(save_tiny_encoder(tmp_path_factory.mktemp("encoder")))


@pytest.fixture(scope="module")
def trained(device, encoder, tmp_path_factory):
    """A model that learned a task and a fact on `device`, its files after each, and the transfers of both."""
    directory, model, step_transfers = tmp_path_factory.mktemp("trained"), create_model(device, encoder=encoder), []
    create_base().save_pretrained(directory / "base")
    TOKENIZER.save_pretrained(directory / "base")
    model.peft_config["default"].base_model_name_or_path = str(directory / "base")
    # Earlier versions of transformers, which GPU images ship, have only the second name.
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    batches, optimizer = create_batches(model, TASK_ROWS), create_optimizer(model, 2e-2)
    torch.manual_seed(0)
    run_steps(model, optimizer, batches * 3)
    for batch in batches:
        with record_transfers() as transfers:
            run_steps(model, optimizer, [batch])
        step_transfers.append(select_blocking(transfers))
    model.save_pretrained(directory / "task")
    add_facts(model, [FACT_ROW])
    model.save_pretrained(directory / "fact")
    return SimpleNamespace(model=model, directory=directory, step_transfers=step_transfers)


def test_task_and_fact_are_learned_and_other_prompts_are_unchanged(trained, device):
    assert_answers(trained.model)
    assert generate_answer(trained.model, TASK_ROWS[1]["prompt"]) == "B"
    input_ids = encode_ids(trained.model, PROMPTS["unrelated"]).to(device)
    assert torch.equal(compute_logits(trained.model, input_ids), compute_logits(create_device_base(device), input_ids))
    assert explain_prompt(trained.model, TOKENIZER, PROMPTS["fact"]).selected.id == "ceo"


def test_training_step_has_few_blocking_transfers(trained):
    worst = max(trained.step_transfers, key=len)
    assert 0 < len(worst) <= MAX_TRAINING_TRANSFERS, Counter(worst)


def test_step_of_fact_training_reads_once(trained, device, monkeypatch):
    model, counts = load_model(trained.directory / "fact", device), []
    monkeypatch.setattr(fact_training, "_MARGIN", torch.inf)
    for step_count in (1, 2, 4):
        monkeypatch.setattr(fact_training, "_MAX_STEPS", step_count)
        trainer = fact_training.FactTrainer(model.concepts.runner, model.concepts.library, model.facts.table.layers)
        with torch.no_grad(), record_transfers() as transfers:
            list(trainer.train_facts([[fact_training.FactSequence([5, 6, 7], [8, 9], 2)]], [None]))
        counts.append(len(select_blocking(transfers)))
    assert counts[2] - counts[1] == 2


def test_library_gives_the_same_answers_on_the_cpu_in_float32(trained):
    model = PeftModel.from_pretrained(create_base(), trained.directory / "fact", torch_device="cpu")
    model.concepts.use_tokenizer(TOKENIZER)
    assert_answers(model)


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"cache_implementation": "static", "disable_compile": True}])
def test_generation_with_other_caches(trained, options):
    assert_answers(trained.model, **options)


@pytest.mark.parametrize(("library", "max_reads"), [("task", 1), ("fact", 3)])
@pytest.mark.parametrize("name", PROMPTS)
@torch.no_grad()
def test_prefill_has_few_reads_and_a_decode_step_has_no_transfer(trained, device, library, max_reads, name):
    """The encoder adds two reads: the tokens of the request, and its embedding."""
    model = load_model(trained.directory / library, device)
    input_ids = encode_ids(model, PROMPTS[name]).to(device)
    # The first calls upload the library.
    model(input_ids[:, -1:], cache=model(input_ids, use_cache=True).cache)
    with record_transfers() as transfers:
        output = model(input_ids, use_cache=True)
    blocking = select_blocking(transfers)
    assert {transfer.kind for transfer in blocking} <= {READ}, blocking
    assert len(blocking) <= max_reads, blocking
    with record_transfers() as transfers:
        for _ in range(2):
            output = model(output.logits[:, -1:].argmax(-1), cache=output.cache)
    assert transfers == []


def test_decode_step_of_continuous_batching_does_not_block(trained):
    prompts, transfer_counts = [encode_ids(trained.model, prompt)[0].tolist() for prompt in PROMPTS.values()], []
    for token_count in (2, 2, 5):
        with record_transfers() as transfers:
            outputs = generate_batch(trained.model, prompts, token_count=token_count, max_batch_tokens=256)
        transfer_counts.append(Counter(select_blocking(transfers)))
    assert [TOKENIZER.decode(output.generated_tokens[0]) for output in outputs[:2]] == list(ANSWERS.values())
    assert transfer_counts[2] == transfer_counts[1]


def test_server_answers_and_samples(trained, device, monkeypatch):
    support = pytest.importorskip("tests.serving.support", exc_type=ModuleNotFoundError)
    server = pytest.importorskip("peft_rce.serving.server", exc_type=ModuleNotFoundError)
    if device.type != "cuda":
        monkeypatch.setattr(ModelSource, "load_model", lambda source: load_model(source.adapter.name, device))
    service = server.ModelService({"bot": ModelSource.from_names(adapter=trained.directory / "fact")}, 1024)
    sampling = {"temperature": 1, "seed": 0, "logprobs": True, "frequency_penalty": 1, "logit_bias": {"1": -100}}
    with support.start_service(service) as running:

        def request_answer(name, **options):
            options = {"model": "bot", "messages": PROMPTS[name], "max_tokens": 3} | options
            return support.get_content(running.client.chat.completions.create(**options))

        assert {name: request_answer(name, temperature=0)[0] for name in ANSWERS} == ANSWERS
        assert request_answer("unrelated", **sampling) == request_answer("unrelated", **sampling)


def test_crystal_answers_without_the_library(trained, device, tmp_path):
    crystal = crystallize(load_model(trained.directory / "task", device), TASK_ROWS, TOKENIZER, settings=FAST_SETTINGS)
    crystal.save_pretrained(tmp_path)
    lora, input_ids = PeftModel.from_pretrained(create_base(), tmp_path), encode_ids(trained.model, PROMPTS["concept"])
    assert TOKENIZER.decode(compute_logits(lora.cpu(), input_ids)[0, -1].argmax()) == ANSWERS["concept"]


def test_default_device_can_be_the_accelerator(device, encoder, tmp_path):
    """`torch.set_default_device` enters the same context."""
    create_base()  # Its weights are cached, and must be those that the CPU generates.
    with device:
        model = create_model(device, encoder=encoder)
        add_facts(run_steps(model, create_optimizer(model, 2e-2), create_batches(model, TASK_ROWS) * 3), [FACT_ROW])
        model.save_pretrained(tmp_path)
        assert_answers(model := load_model(tmp_path, device))
        [output] = generate_batch(model, encode_ids(model, PROMPTS["fact"]).tolist(), token_count=2)
    assert TOKENIZER.decode(output.generated_tokens[0]) == ANSWERS["fact"]
