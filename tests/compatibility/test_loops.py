"""Hand-written loops, with and without accelerate."""

import copy
import io
import math

import pytest
import torch
from accelerate import Accelerator
from peft import PeftModel, get_peft_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.nn import functional

from peft_rce import RCEConfig
from peft_rce.evolution.candidate import CandidateParameters
from peft_rce.evolution.samples import CAPACITIES
from peft_rce.integrations.optimizer import reset_moments
from tests.compatibility.support import (
    PROBE_IDS,
    assert_same_tensors,
    compute_adapted_logits,
    create_batches,
    get_library_state,
    list_event_kinds,
    load_adapter,
)
from tests.learning import (
    LEARNING_RATE,
    compute_accuracy,
    create_base_model,
    create_optimizer,
    create_rce_model,
    create_task_batch,
    run_steps,
    train_task,
)


def list_trainable_parameters(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def test_a_loop_grows_the_library_task_after_task():
    model = create_rce_model()
    run_steps(model, create_optimizer(model), create_batches(30, 30))
    compute_adapted_logits(model)
    assert len(model.concepts) == 2
    assert min(compute_accuracy(model, 0), compute_accuracy(model, 1)) > 0.9


def test_a_loop_with_its_own_loss_and_no_labels_learns():
    model = create_rce_model().train()
    optimizer = create_optimizer(model)
    for batch in create_batches(30):
        logits = model(input_ids=batch["input_ids"]).logits
        functional.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
    compute_adapted_logits(model)
    assert compute_accuracy(model, 0) > 0.9


def test_a_loop_that_never_leaves_evaluation_mode_learns():
    model = create_rce_model().eval()
    optimizer = create_optimizer(model)
    for batch in create_batches(30):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    compute_adapted_logits(model)
    assert compute_accuracy(model, 0) > 0.9


class AdamWSubclass(torch.optim.AdamW):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize("step_style", ["closure", "keyword closure", "subclass"])
def test_other_ways_to_take_a_step_give_the_same_library(step_style):
    reference, model = create_rce_model(), create_rce_model().train()
    run_steps(reference, create_optimizer(reference), create_batches(8))
    optimizer = (
        AdamWSubclass(list_trainable_parameters(model), LEARNING_RATE)
        if step_style == "subclass"
        else create_optimizer(model)
    )
    for batch in create_batches(8):

        def closure(batch=batch):
            optimizer.zero_grad()
            model(**batch).loss.backward()

        if step_style == "keyword closure":
            optimizer.step(closure=closure)
        else:
            optimizer.step(closure if step_style == "closure" else closure())
    assert torch.equal(compute_adapted_logits(model), compute_adapted_logits(reference))


def test_an_accelerate_loop_accumulates_and_resumes_exactly(tmp_path):
    def run_loop(batches, *, resume=False):
        accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), create_rce_model().train()
        model, optimizer = accelerator.prepare(model, create_optimizer(model))
        if resume:
            accelerator.load_state(tmp_path)
        for batch in batches:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                optimizer.step()
                optimizer.zero_grad()
        accelerator.save_state(tmp_path)
        return model

    uninterrupted = run_loop(create_batches(24))
    compute_adapted_logits(uninterrupted)
    assert uninterrupted.concepts.library.steps == 12
    run_loop(create_batches(24)[:12])
    assert_same_tensors(
        get_library_state(run_loop(create_batches(24)[12:], resume=True)), get_library_state(uninterrupted)
    )


@pytest.mark.parametrize("kind", ["reentrant", "not reentrant", "wrapper"])
def test_checkpointing_gives_the_same_gradients_and_counts_rows_once(saved, kind):
    reference, model = (load_adapter(saved.one, is_trainable=True) for _ in range(2))
    compute_adapted_logits(reference)
    if kind == "wrapper":
        layer = type(model.get_decoder().layers[0])
        apply_activation_checkpointing(model, check_fn=lambda module: isinstance(module, layer))
    else:
        model.activation_checkpointing_enable({"use_reentrant": kind == "reentrant"})
    for each in (reference, model):
        run_steps(
            each, create_optimizer(each), [batch | {"use_cache": False} for batch in create_batches(5, first_task=1)]
        )
        each.train()(**create_task_batch(1, 8), use_cache=False).loss.backward()
        assert each.concepts.adapter.engine.state.total_count == 40
    for actual, expected in zip(list_trainable_parameters(model), list_trainable_parameters(reference), strict=True):
        assert expected.grad.any()
        torch.testing.assert_close(actual.grad, expected.grad)
    torch.testing.assert_close(compute_adapted_logits(model), compute_adapted_logits(reference))


def test_training_with_weight_decay_leaves_earlier_concepts_bit_identical(saved):
    model = load_adapter(saved.one, is_trainable=True)
    compute_adapted_logits(model)
    (before,) = copy.deepcopy(list(model.concepts))
    train_task(model, 1, weight_decay=0.5)
    after = model.concepts[before.id]
    assert len(model.concepts) == 2
    assert_same_tensors(vars(after.edit) | vars(after.gate.keys), vars(before.edit) | vars(before.gate.keys))
    assert compute_accuracy(model, 0) > 0.9


@pytest.mark.parametrize("has_candidate", [False, True])
def test_evaluation_changes_no_tensor_usage_or_flag(saved, has_candidate):
    model = train_task(load_adapter(saved.one, is_trainable=True), 1, 10) if has_candidate else load_adapter(saved.one)

    def get_flags():
        return [p.requires_grad for p in model.parameters()], [module.training for module in model.modules()]

    compute_adapted_logits(model)
    tensors, before = copy.deepcopy(model.state_dict()), get_flags()
    model(**create_task_batch(1, 8))
    model.generate(PROBE_IDS[:, :5], max_new_tokens=3, pad_token_id=1)
    with model.disable_adapter(), torch.inference_mode():
        model(PROBE_IDS)
    assert_same_tensors(model.state_dict(), tensors)
    assert get_flags() == before


def test_evaluating_between_steps_does_not_change_the_run():
    reference, model = create_rce_model(), create_rce_model()
    run_steps(reference, create_optimizer(reference), create_batches(10))
    optimizer = create_optimizer(model)
    for batch in create_batches(10):
        run_steps(model, optimizer, [batch])(**create_task_batch(2, 4))
    compute_adapted_logits(model)
    assert_same_tensors(get_library_state(model), get_library_state(reference))


@pytest.mark.parametrize("factor", [math.nan, math.inf])
@pytest.mark.parametrize("step_index", [0, 5])
def test_a_step_with_a_non_finite_loss_changes_nothing(factor, step_index):
    reference, model, batches = create_rce_model(), create_rce_model(), create_batches(10)
    run_steps(reference, create_optimizer(reference), batches)
    optimizer = create_optimizer(model)
    run_steps(model, optimizer, batches[:step_index]).train()
    (model(**create_task_batch(3, 8)).loss * factor).backward()
    optimizer.step()
    optimizer.zero_grad()
    compute_adapted_logits(run_steps(model, optimizer, batches[step_index:]))
    assert_same_tensors(get_library_state(model), get_library_state(reference))


def test_batches_without_labels_add_nothing_and_the_summary_reports_it(saved):
    model = load_adapter(saved.one, is_trainable=True)
    batch = create_task_batch(1, 8) | {"labels": torch.full((8, 9), -100)}
    run_steps(model, create_optimizer(model), [batch] * 2)
    assert torch.equal(compute_adapted_logits(model), saved.logits[saved.one])
    assert "no token is trained" in model.concepts.summary()


@pytest.mark.parametrize(("rate", "steps"), [(1e30, 2), (1e12, 6), (1e4, 16)])
def test_a_diverged_candidate_is_not_admitted(saved, tmp_path, rate, steps):
    model = load_adapter(saved.one, is_trainable=True)
    run_steps(model, create_optimizer(model, rate), create_batches(steps, first_task=1)).save_pretrained(tmp_path)
    assert torch.equal(compute_adapted_logits(load_adapter(tmp_path)), saved.logits[saved.one])


def test_float16_with_a_loss_scaler_learns_after_the_steps_that_overflow():
    model, scaler = create_rce_model().train(), torch.amp.GradScaler("cpu", init_scale=2.0**24, backoff_factor=1 / 16)
    optimizer = create_optimizer(model)
    for batch in create_batches(30):
        with torch.autocast("cpu", torch.float16):
            loss = model(**batch).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    compute_adapted_logits(model)
    assert scaler.get_scale() < 2**24
    assert compute_accuracy(model, 0) > 0.9


def test_a_loop_resumes_exactly_from_the_adapter_and_the_optimizer(tmp_path):
    uninterrupted, batches = create_rce_model(), create_batches(10, 10)
    optimizer = create_optimizer(uninterrupted)
    run_steps(uninterrupted, optimizer, batches[:6]).save_pretrained(tmp_path)
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    compute_adapted_logits(run_steps(uninterrupted, optimizer, batches[6:]))
    resumed = load_adapter(tmp_path, is_trainable=True)
    optimizer = create_optimizer(resumed)
    optimizer.load_state_dict(torch.load(tmp_path / "optimizer.pt"))
    assert_same_tensors(get_library_state(run_steps(resumed, optimizer, batches[6:])), get_library_state(uninterrupted))


@pytest.mark.parametrize("name", ["AdamW", "Adafactor", "RMSprop", "SGD", "AdamW8bit"])
def test_a_new_candidate_takes_the_step_of_a_new_optimizer(name):
    def create_named_optimizer(parameters):
        if name == "AdamW8bit":
            return pytest.importorskip("bitsandbytes").optim.AdamW8bit(parameters.parameters(), 0.01, min_8bit_size=1)
        return getattr(torch.optim, name)(parameters.parameters(), 0.01, **{"momentum": 0.9} if name == "SGD" else {})

    def run_step(parameters, optimizer, seed):
        parameters.assign_weights(parameters.create_initial_weights())
        for weight in parameters.parameters():
            weight.grad = torch.randn(weight.shape, generator=torch.Generator().manual_seed(seed))
        optimizer.step()
        return parameters.copy_weights()

    adapter = create_rce_model().concepts.adapter
    used, fresh = (CandidateParameters(adapter.layout, adapter.config) for _ in range(2))
    run_step(used, optimizer := create_named_optimizer(used), 1)
    reset_moments(optimizer, used)
    assert_same_tensors(run_step(used, optimizer, 2), run_step(fresh, create_named_optimizer(fresh), 2))


def test_an_optimizer_state_of_another_library_is_rejected(saved):
    model, other = create_rce_model(), load_adapter(saved.two, is_trainable=True)
    optimizer = create_optimizer(model)
    compute_adapted_logits(run_steps(model, optimizer, create_batches(6)))
    with pytest.raises(ValueError, match="another library"):
        create_optimizer(other).load_state_dict(optimizer.state_dict())
    assert torch.equal(compute_adapted_logits(other), saved.logits[saved.two])


def test_ten_times_the_data_takes_at_most_ten_times_the_passes_and_no_more_memory(monkeypatch):
    # Memory grows until the sample buffer is full, which this capacity reaches in the shorter run.
    for role in CAPACITIES:
        monkeypatch.setitem(CAPACITIES, role, 32)

    def measure_cost(steps):
        model, passes, state = create_rce_model(), [], io.BytesIO()
        model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1))
        optimizer = create_optimizer(model)
        run_steps(model, optimizer, create_batches(1))
        passes.clear()
        run_steps(model, optimizer, create_batches(steps + 1)[1:])
        count = len(passes)
        compute_adapted_logits(model)
        torch.save(optimizer.state_dict(), state)
        assert list_event_kinds(model).count("spawn") == 1
        return count, state.tell()

    (passes, memory), (more_passes, more_memory) = measure_cost(8), measure_cost(80)
    assert more_passes <= 10 * passes
    assert more_memory < 1.1 * memory


@pytest.mark.parametrize("cast_after", [False, True])
def test_a_bfloat16_model_learns_and_its_library_keeps_its_precision(cast_after, tmp_path):
    base = create_base_model() if cast_after else create_base_model().bfloat16()
    model = get_peft_model(base, RCEConfig(task_type="CAUSAL_LM"))
    train_task(model.bfloat16() if cast_after else model, 0, 30)
    compute_adapted_logits(model)
    assert compute_accuracy(model, 0) > 0.9
    model.save_pretrained(tmp_path)
    reloaded = PeftModel.from_pretrained(
        create_base_model() if cast_after else create_base_model().bfloat16(), tmp_path
    )
    assert_same_tensors(get_library_state(reloaded.bfloat16()), get_library_state(model))
