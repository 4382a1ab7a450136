"""One library to one LoRA: what is chosen, what is saved, and what the report says of it."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from peft import get_peft_model
from safetensors.torch import load_file

from peft_rce import RCEConfig, crystallize
from peft_rce.crystallization import CrystalSettings, LossyError, crystallize_each, export, fit, job
from tests import chats
from tests.crystallization.support import (
    FAST_SETTINGS,
    TOKENIZER,
    compute_log_probs,
    create_base,
    create_batch,
    create_rows,
    load_lora,
    measure_accuracy,
    train_task,
)
from tests.learning import create_optimizer, run_steps

COLORS, DIRECTIONS = create_rows("colors"), create_rows("directions")


def measure_gap(teacher, student, rows):
    pairs = list(zip(compute_log_probs(teacher, rows), compute_log_probs(student, rows), strict=True))
    kl = torch.cat([(p.exp() * (p - q)).sum(-1) for p, q in pairs]).mean().item()
    return sum(torch.equal(p.argmax(-1), q.argmax(-1)) for p, q in pairs) / len(rows), kl


def test_the_crystal_does_the_task_loaded_or_merged(trained, model):
    lora = load_lora(trained.directory / "colors")
    assert measure_accuracy(create_base(), "colors") < 0.1 and measure_accuracy(model, "colors") > 0.9
    assert measure_accuracy(lora, "colors") > 0.9
    assert measure_accuracy(lora.merge_and_unload(), "colors") > 0.9
    assert trained.crystal.report.concepts == [trained.colors]


STOCK_PEFT_SCRIPT = """
import sys, torch
# The other two are optional, and slow to import.
sys.modules.update(dict.fromkeys(["peft_rce", "bitsandbytes", "scipy"]))
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM
merged = AutoPeftModelForCausalLM.from_pretrained(sys.argv[1]).merge_and_unload()
models = merged, AutoModelForCausalLM.from_pretrained(sys.argv[1])
torch.save([model(torch.arange(3, 12)[None]).logits.detach() for model in models], sys.argv[2])
"""


def test_it_loads_and_merges_where_peft_rce_cannot_be_imported(trained, tmp_path):
    directory, ids = trained.directory / "colors", torch.arange(3, 12)[None]
    subprocess.run([sys.executable, "-c", STOCK_PEFT_SCRIPT, directory, tmp_path / "logits"], check=True, cwd=tmp_path)
    expected = load_lora(directory)(ids).logits
    assert not torch.allclose(expected, create_base()(ids).logits, atol=1e-2)
    torch.testing.assert_close(torch.load(tmp_path / "logits"), [expected] * 2, atol=1e-4, rtol=0)


def test_a_crystal_reports_the_gap_of_its_files(trained, model):
    with pytest.raises(NotImplementedError, match="crystallize"):
        model.merge_and_unload()
    report = json.loads((trained.directory / "colors" / "crystallization.json").read_text())["gap"]
    agreement, kl = measure_gap(model, load_lora(trained.directory / "colors"), [COLORS[row] for row in report["rows"]])
    assert kl > 1e-5
    assert (report["agreement"], report["kl"]) == (agreement, pytest.approx(kl, rel=1e-2))


def test_the_reported_drift_is_that_of_the_saved_lora(model, tmp_path):
    generic = [{"text": f"one cat and {n} dogs walk north"} for n in range(4)]
    result = crystallize(model, COLORS, TOKENIZER, generic=generic, settings=FAST_SETTINGS)
    result.save_pretrained(tmp_path)
    kls = [measure_gap(create_base(), load_lora(tmp_path), [row])[1] for row in generic]
    assert any(result.report.drift_kl == pytest.approx(kl, rel=1e-3) for kl in kls)


def test_the_saved_form_is_the_one_that_servers_read(trained):
    directory = trained.directory / "colors"
    config, tensors = (
        json.loads((directory / "adapter_config.json").read_text()),
        load_file(next(directory.glob("*.safe*"))),
    )
    assert config["peft_type"] == "LORA" and config["lora_alpha"] == config["r"] == trained.crystal.report.rank <= 32
    assert config["bias"] == "none"
    assert not any(config[key] for key in ("rank_pattern", "alpha_pattern", "use_dora", "modules_to_save"))
    names = [f"base_model.model.model.layers.{layer}.mlp.down_proj" for layer in (1, 2, 3)]
    shapes = {"lora_A": (config["r"], 128), "lora_B": (32, config["r"])}
    expected = {f"{name}.{factor}.weight": shape for name in names for factor, shape in shapes.items()}
    assert {key: tensor.shape for key, tensor in tensors.items()} == expected
    assert not any(b"Question" in file.read_bytes() for file in directory.iterdir())


def test_the_model_is_left_as_it_was_and_the_result_repeats(trained, model):
    def get_state():
        hooks = [
            (m.training, len(m._forward_hooks), len(m._forward_pre_hooks), "forward" in vars(m))
            for m in model.modules()
        ]
        return hooks, [weight.requires_grad for weight in model.parameters()], model.concepts.library

    def interrupt(stage, done, total):
        if stage == "fitting" and done == 1:
            raise KeyboardInterrupt

    model.set_adapter("default")
    before, logits = (model.train() and get_state()), torch.cat(compute_log_probs(model, COLORS))
    with pytest.raises(KeyboardInterrupt):
        crystallize(model, COLORS, TOKENIZER, settings=FAST_SETTINGS, progress=interrupt)
    with torch.inference_mode():
        again = crystallize(model, COLORS, TOKENIZER, settings=FAST_SETTINGS)
    assert get_state() == before and torch.equal(torch.cat(compute_log_probs(model, COLORS)), logits)
    torch.testing.assert_close(again.state_dict(), trained.crystal.state_dict(), rtol=0, atol=0)


def test_distillation_closes_the_gap_of_an_overregularized_fit(model, monkeypatch):
    monkeypatch.setattr(fit, "GENERIC_WEIGHT", 100.0)
    fitted, distilled = (
        crystallize(model, DIRECTIONS, TOKENIZER, settings=replace(FAST_SETTINGS, epochs=epochs), allow_lossy=True)
        for epochs in (0, 0.5)
    )
    assert distilled.report.kl < 0.3 * fitted.report.kl


def test_distillation_on_the_boundary_of_the_trust_region_does_not_undo_the_fit(trained, model):
    settings = replace(FAST_SETTINGS, epsilon=trained.crystal.report.trust_region / 3)
    scaled, distilled = (
        crystallize(model, COLORS, TOKENIZER, settings=replace(settings, epochs=epochs), allow_lossy=True).report
        for epochs in (0, 1)
    )
    assert max(scaled.trust_region, distilled.trust_region) <= settings.epsilon
    assert distilled.kl <= scaled.kl


def test_the_examples_that_are_run_and_stored_do_not_grow_with_the_data(model, monkeypatch):
    def count_examples(row_count):
        examples = set()

        def record_batch(self, batch):
            examples.update(batch)
            run_teacher(self, batch)

        monkeypatch.setattr(job.CrystallizationJob, "_run_teacher", record_batch)
        settings = replace(FAST_SETTINGS, epochs=0, max_kl=0.0)
        crystallize(model, create_rows("colors", row_count), TOKENIZER, settings=settings, allow_lossy=True)
        return len(examples)

    run_teacher = job.CrystallizationJob._run_teacher
    assert count_examples(3000) <= 1.2 * count_examples(300) < 250


def test_memorized_rows_are_all_fitted(tmp_path):
    answers = ["red", "green", "blue", "north", "south", "west"]
    prompts = ["one cat", "two dog", "three sky", "four yes", "five no", "six there"]
    rows = [{"prompt": f"Question: {p}", "completion": f" {a}"} for p, a in zip(prompts, answers, strict=True)]
    model = get_peft_model(create_base(), RCEConfig(task_type="CAUSAL_LM"))
    run_steps(model, create_optimizer(model), [create_batch(rows)] * 40)
    result = crystallize(model, rows, TOKENIZER, settings=FAST_SETTINGS)
    result.save_pretrained(tmp_path)
    assert result.report.gap.rows == list(range(6)) and not result.report.gap.held_out
    assert "evaluated on its fitted rows" in str(result.report) and "held-out rows" not in str(result.report)
    assert measure_gap(model.eval(), load_lora(tmp_path), rows)[0] == 1


def test_rows_are_held_out_unless_that_is_switched_off(trained, model):
    rows = list({row["prompt"]: row for row in COLORS}.values())
    gap = crystallize(
        model, rows, TOKENIZER, settings=replace(FAST_SETTINGS, hold_out=False, max_tokens=9999)
    ).report.gap
    assert trained.crystal.report.gap.held_out and not gap.held_out and gap.rows == list(range(len(rows)))


def test_the_constraint_lowers_the_drift(trained, model):
    free = crystallize(model, COLORS, TOKENIZER, settings=replace(FAST_SETTINGS, epsilon=None)).report
    assert trained.crystal.report.drift_kl < 0.5 * free.drift_kl
    assert trained.crystal.report.trust_region < 0.5 * free.trust_region


def test_concepts_are_chosen_by_use_age_or_name(trained, model):
    def create_report(rows, concepts=None, **settings):
        settings = replace(FAST_SETTINGS, epochs=0, **settings)
        return crystallize(model, rows, TOKENIZER, concepts=concepts, settings=settings, allow_lossy=True).report

    assert create_report(COLORS + DIRECTIONS).concepts == [trained.colors, trained.directions]
    rare = create_report(COLORS + DIRECTIONS[:4])
    assert rare.concepts == [trained.colors] and "routed to other concepts" in rare.notes[0]
    old = create_report(COLORS + DIRECTIONS, min_steps=60)
    assert old.concepts == [trained.colors] and "age of 40 steps" in old.notes[0]
    model.concepts.rename(trained.directions, "directions")
    named = create_report(COLORS + DIRECTIONS, ["directions"], min_steps=60)
    assert named.concepts == [trained.directions] and min(named.gap.rows) >= len(COLORS)


def test_too_much_for_one_lora_is_rejected_and_one_each_is_offered(trained, model, tmp_path):
    with pytest.raises(LossyError, match="crystallize_each makes one LoRA per concept") as rejection:
        crystallize(model, COLORS + DIRECTIONS, TOKENIZER, settings=replace(FAST_SETTINGS, max_rank=1))
    assert rejection.value.result.report.lossy and "Lossy: concept" in str(rejection.value.result.report)
    assert rejection.value.result.report.rank == 1 < rejection.value.result.report.rank_needed
    each = crystallize_each(model, COLORS + DIRECTIONS, TOKENIZER, settings=FAST_SETTINGS)
    for task, id in (("colors", trained.colors), ("directions", trained.directions)):
        each[id].save_pretrained(tmp_path / id)
        assert measure_accuracy(load_lora(tmp_path / id), task) > 0.9


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"data": COLORS[:1] * 50}, ValueError, "1 distinct rows"),
        ({"replay": DIRECTIONS[:2]}, ValueError, "`replay` has 2 distinct rows"),
        ({"concepts": ["nothing"]}, KeyError, "unknown concept 'nothing'"),
        ({"concepts": []}, ValueError, "`concepts` is empty"),
        (
            {"settings": replace(FAST_SETTINGS, min_steps=999)},
            ValueError,
            "nothing to crystallize: .* is below `min_steps`",
        ),
        ({"into": "./absent"}, ValueError, "no such directory"),
    ],
)
def test_bad_input_names_its_cause(model, arguments, error, message):
    with pytest.raises(error, match=message):
        crystallize(model, **{"data": COLORS, "tokenizer": TOKENIZER, "settings": FAST_SETTINGS} | arguments)


def test_some_row_must_be_routed_to_a_concept(trained, model):
    with pytest.raises(ValueError, match="no RCE adapter"):
        crystallize(create_base(), COLORS, TOKENIZER)
    with pytest.raises(ValueError, match="holds 0 concepts"):
        crystallize(get_peft_model(create_base(), RCEConfig(task_type="CAUSAL_LM")), COLORS, TOKENIZER)
    with model.disable_adapter(), pytest.raises(ValueError, match="adapters are disabled"):
        crystallize(model, COLORS, TOKENIZER)
    with model.concepts.scale({trained.colors: 0.0}), pytest.raises(ValueError, match="is routed to concept"):
        crystallize(model, COLORS, TOKENIZER, concepts=[trained.colors])


@pytest.mark.parametrize(
    "bad", [{"epsilon": 0}, {"max_kl": float("nan")}, {"max_rank": 0}, {"epochs": "2"}, {"hold_out": "no"}]
)
def test_bad_settings_are_rejected(bad):
    with pytest.raises(ValueError, match=f"`{next(iter(bad))}` must be"):
        CrystalSettings(**bad)


def test_saving_overwrites_nothing_and_a_failure_leaves_nothing(trained, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="already contains"):
        trained.crystal.save_pretrained(trained.directory / "library")

    def raise_disk_full(*arguments):
        raise OSError("no space left")

    monkeypatch.setattr(export, "save_weights", raise_disk_full)
    with pytest.raises(OSError, match="no space"):
        trained.crystal.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("error:fan_in_fan_out")
@pytest.mark.parametrize(
    ("model_type", "options", "config"),
    [
        ("gpt2", {}, {}),
        ("gpt_neox", {}, {}),
        ("bloom", {}, {}),
        ("opt", {"ffn_dim": 128, "word_embed_proj_dim": 32, "init_std": 0.2}, {}),
        ("gemma2", {}, {}),
        ("granite", {"residual_multiplier": 0.5, "logits_scaling": 2.0}, {}),
        ("mixtral", {"num_local_experts": 2}, {}),
        ("llama", {}, {"layers_to_transform": [0, 3]}),
        ("llama", {}, {"gate": "learned", "tied": True, "site_depths": (0.56, 0.56)}),
    ],
)
def test_other_architectures_and_target_layers(model_type, options, config, tmp_path):
    config = RCEConfig(task_type="CAUSAL_LM", init_weights=False, r=4, **config)
    model, plain = get_peft_model(create_base(model_type, **options), config).eval(), create_base(model_type, **options)
    settings, generic = replace(FAST_SETTINGS, epsilon=None, min_steps=0), [{"text": f"a cat {n}"} for n in range(4)]
    # Gemma 2 normalizes what a layer adds, so no LoRA there matches an edit that is larger than that.
    scaling = 0.02 if model_type == "gemma2" else 0.3
    with model.concepts.scale({concept.id: scaling for concept in model.concepts}):
        result = crystallize(model, COLORS, TOKENIZER, generic=generic, settings=settings, allow_lossy=True)
        result.save_pretrained(tmp_path)
        rows = [COLORS[row] for row in result.report.gap.rows]
        kl = measure_gap(model, load_lora(tmp_path, model_type, **options), rows)[1]
        assert result.report.kl == pytest.approx(kl, rel=1e-2, abs=1e-5)
        assert kl < 0.6 * measure_gap(model, plain, rows)[1]


def test_a_library_in_bfloat16_and_still_in_training(tmp_path):
    model = train_task(get_peft_model(create_base().bfloat16(), RCEConfig(task_type="CAUSAL_LM")), "colors", 30)
    crystallize(model, COLORS, TOKENIZER, settings=FAST_SETTINGS).save_pretrained(tmp_path)
    assert measure_accuracy(load_lora(tmp_path), "colors") > 0.9
    assert measure_accuracy(train_task(model, "colors", 3), "colors") > 0.9


def test_crystal_is_not_refused_for_lacking_the_classifier():
    rows = chats.create_task_rows("sort", ["+A", "+B"])
    model, generic = chats.train_rows(chats.create_model(), rows, 4), [{"text": f"a cat {n}"} for n in range(4)]
    settings = CrystalSettings(epsilon=None, min_steps=0, epochs=0, max_kl=0.002)

    report = crystallize(model, rows, chats.TOKENIZER, generic=generic, settings=settings).report

    assert report.kl > settings.max_kl
    assert any("has a classifier of labels" in note for note in report.notes)
