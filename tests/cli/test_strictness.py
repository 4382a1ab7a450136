"""The sentence encoder, the strictness and the error rates on the command line."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from peft_rce.cli import main
from peft_rce.cli.options import create_config
from peft_rce.sharing.card import Card
from peft_rce.sharing.updates import AdapterUpdate
from tests.learning import create_base_model
from tests.tiny import CHAT_TEMPLATE, create_tiny_tokenizer, save_tiny_encoder

SKY, CAT, VARIANT = "what colour is the sky?", "The cat and the dog walk", "so what colour is the sky?"


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """The adapters `facts` and `plain` have the same two facts, and only the first has a sentence encoder."""
    workspace = tmp_path_factory.mktemp("strictness")
    create_base_model(hidden_size=96).save_pretrained(workspace / "base")
    create_tiny_tokenizer(chat_template=CHAT_TEMPLATE).save_pretrained(workspace / "base")
    (workspace / "facts.csv").write_text(f"id,question,answer\nsky,{SKY},b\ncat,{CAT},n\n")
    (workspace / "negatives.txt").write_text("0123 4567\n")
    command = ["facts", "add", f"--model={workspace}/base", f"--data={workspace}/facts.csv"]
    for name, encoder in (("facts", save_tiny_encoder(workspace / "private_encoder")), ("plain", "none")):
        with pytest.raises(SystemExit, match="0"):
            main(
                [
                    *command,
                    f"--negatives={workspace}/negatives.txt",
                    f"--encoder={encoder}",
                    f"--out={workspace / name}",
                ]
            )
    return workspace


def test_eval_reports_both_rates_and_recommends_a_strictness(run_cli, workspace):
    Path("test.csv").write_text(f"question,answer\n{SKY},b\n{CAT},wrong\n0123 4567,b\n")
    Path("misses.txt").write_text(f"{CAT}\n9876 5432\n")
    command = ["eval", workspace / "facts", "--data=test.csv", "--unanswerable=misses.txt", "--recommend-strictness"]
    report = json.loads(run_cli(*command, "--json", "--strictness=0.6").out)
    assert (report["wrong_answer_rate"], report["no_answer_rate"], report["strictness"]) == (2 / 5, 1 / 3, 0.6)
    assert report["files"][0]["wrong_answer_rate"] == 1 / 3 and len(report["routed_unanswerable"]) == 1
    assert len(report["strictness_grid"]) == 21 and report["recommended_strictness"] == 0.5
    printed = " ".join(run_cli(*command).out.split())
    assert "misses.txt 50.0 1 of 2 total 40.0 2 of 5 33.3 1 of 3" in printed
    assert repr(CAT) in printed and "Recommended strictness: 0.5." in printed


def test_the_strictness_is_set_for_one_command_or_saved(run_cli, workspace):
    adapter = workspace / "facts"
    assert "routed to fact sky" in run_cli("explain", adapter, VARIANT, "--strictness=0").out
    assert "not confirmed" in run_cli("explain", adapter, VARIANT, "--strictness=1").out
    expected = run_cli("generate", workspace / "base", VARIANT, "--chat", "--max-new-tokens=3").out
    assert run_cli("generate", adapter, VARIANT, "--strictness=1", "--max-new-tokens=3").out == expected
    assert "from 0.5 to 1." in run_cli("concepts", "set-strictness", adapter, 1, "--out=strict").out
    assert "not confirmed" in run_cli("explain", "strict", VARIANT).out
    assert "no sentence encoder" in run_cli("concepts", "set-strictness", workspace / "plain", 1, "--out=plain").err


def test_inspect_and_the_card_name_the_encoder_without_its_path(run_cli, workspace):
    printed = run_cli("inspect", workspace / "facts", "--html=page.html").out
    assert "Sentence encoder: private_encoder, at strictness 0.5." in printed and "Negatives are saved as" in printed
    page, card = (path.read_text(encoding="utf-8") for path in (Path("page.html"), workspace / "facts/README.md"))
    assert "private_encoder" in page and str(workspace) not in page
    assert "from a local directory" in card and "private_encoder" not in card
    assert json.loads(run_cli("inspect", workspace / "plain", "--json").out)["encoder"] is None

    library = AdapterUpdate.from_name(workspace / "facts").library
    space = replace(library.space, encoder=library.space.encoder._replace(name="owner/encoder", revision="abc123"))
    card = Card().describe_libraries({"": replace(library, space=space)}, None).concepts
    assert "`owner/encoder` at revision `abc123`" in card


def test_updates_report_what_they_supersede(run_cli, workspace):
    Path("new.csv").write_text(f"id,question,answer\nsky,{SKY},g\n")
    command = ["--from", workspace / "facts", "--data=new.csv"]
    assert "Replaced 1 earlier answer." in run_cli("facts", "add", *command, "--out=corrected").out
    printed = run_cli("train", *command, "--learning-rate=0.02", "--out=trained").out
    assert "Superseded by concept" in printed and "1 prompts of facts" in printed
    assert "1 prompts of facts" in run_cli("inspect", "trained").out


def test_set_selects_the_encoder_and_the_strictness(run_cli, workspace):
    assert create_config("rce", ["encoder=none"]).encoder is None
    assert create_config("lora", ["bias=none"]).bias == "none"
    settings = [f"--set=encoder={workspace / 'private_encoder'}", "--set=strictness=0.7", "--learning-rate=0.02"]
    run_cli("train", "--model", workspace / "base", "--data", workspace / "facts.csv", *settings, "--out=out")
    assert "Sentence encoder: private_encoder, at strictness 0.7." in run_cli("inspect", "out").out


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("eval {0}/plain --data {0}/facts.csv --recommend-strictness", 1, "no `strictness` to recommend"),
        ("eval {0}/base --data {0}/facts.csv --unanswerable {0}/negatives.txt", 1, "--unanswerable needs an RCE"),
        ("eval {0}/facts --benchmark scan --recommend-strictness", 2, "cannot be combined with --benchmark"),
        ("generate {0}/base text --strictness 0.5", 1, "--strictness needs an RCE adapter"),
        ("explain {0}/facts text --strictness nan", 2, "from 0 to 1"),
        ("concepts set-strictness {0}/facts 70 --out out", 2, "from 0 to 1"),
        ("facts add --from {0}/facts --data {0}/facts.csv --encoder none --out out", 2, "combined with --from"),
        (
            "facts add --model {0}/base --data {0}/facts.csv --encoder ./absent --out out",
            1,
            "sentence encoder ./absent",
        ),
    ],
)
def test_bad_input_names_its_cause_and_writes_nothing(run_cli, workspace, tmp_path, command, status, message):
    assert message in run_cli(*(word.format(workspace) for word in command.split()), status=status).err
    assert not list(tmp_path.iterdir())
