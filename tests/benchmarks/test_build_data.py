"""`examples/benchmarks/build_data.py` on small files in the formats of its sources."""

import gzip
import json

import pytest

from examples.benchmarks import build_data

COUNT = 12
LONG_TEXT = " ".join(["word"] * 60)


def create_utterance(*spans):
    return {
        "data": [{"text": span} if isinstance(span, str) else {"entity": span[0], "text": span[1]} for span in spans]
    }


def create_sources():
    """Return each file's content. Every row that a filter must drop contains "dropped"."""
    numbers = range(COUNT)
    requests = {
        split: [
            [f"{split} {domain} {n}", f"ask_{domain}"] for domain in (*build_data.DOMAINS, "dropped") for n in numbers
        ]
        for split in ("train", "test")
    }
    sources = {
        f"{build_data.CLINC}/domains.json": {domain: [f"ask_{domain}"] for domain in build_data.DOMAINS},
        f"{build_data.CLINC}/data_small.json": requests,
        build_data.NUMERSENSE: "".join(f"Robot {n} has <mask> arms.\ttwo\n" for n in numbers) + "dropped <mask>\tno",
        build_data.XED: "".join(f"Line {n} of {label} .\t{label}\n" for n in numbers for label in "1456")
        + "A dropped line here .\t1, 4\nAnother dropped line here .\t8\n",
        build_data.WIKITEXT: " = Title = \n",
        f"{build_data.LOCFT}/zsre/zsre_3k.json": [
            {"src": f"Who is {n}?", "alt": "Ada" * bool(n), "rephrase": f"{n} is who?", "loc": "nq question: why"}
            for n in numbers
        ],
        f"{build_data.LOCFT}/counterfact/counterfact_3k.json": [
            {"prompt": f"{n} is in", "target_new": "Asia", "rephrase_prompt": f"{n} lies in", "locality_prompt": "X in"}
            for n in numbers
        ],
    }
    for split in ("train", "test"):
        lines = [f"IN: {split} left {n} OUT: I_TURN_LEFT I_WALK\n" for n in numbers]
        sources[f"{build_data.SCAN}/tasks_{split}_simple.txt"] = "".join(lines) + "IN: dropped OUT:" + " I_RUN" * 7
    for name in ("clickbait", "non_clickbait"):
        sources[f"{build_data.CLICKBAIT}/{name}_data.gz"] = "".join(f"{name} {n}\n\n" for n in numbers)
    for intent in build_data.SNIPS_INTENTS:
        utterances = [create_utterance(f"{intent} {n}  ", ("time", "now "), "in ", ("city", "Oslo")) for n in numbers]
        utterances.append(create_utterance(("dropped", "one "), ("dropped", "two")))
        sources[f"{build_data.SNIPS}/{intent}/train_{intent}_full.json"] = {intent: utterances}
    for files, *_ in build_data.INSTRUCTIONS.values():
        for file in files:
            items = [{"label": "Good", "sentence": f"Title:  {n}\nText: {LONG_TEXT}\n"} for n in numbers]
            sources[f"{build_data.O_LORA}/{file}"] = items
    return sources


@pytest.fixture
def output_directory(tmp_path, monkeypatch):
    for name, content in create_sources().items():
        (path := tmp_path / "remote" / name).parent.mkdir(parents=True, exist_ok=True)
        encoded = (content if isinstance(content, str) else json.dumps(content)).encode()
        path.write_bytes(gzip.compress(encoded) if name.endswith(".gz") else encoded)
    counts = {"TRAIN_COUNT": 8, "TEST_COUNT": 4, "CB_COUNTS": (8, 4), "FACT_COUNTS": {"zsre": 11, "counterfact": 12}}
    for name, value in (counts | {"BASE_URL": (tmp_path / "remote").as_uri()}).items():
        monkeypatch.setattr(build_data, name, value)
    return tmp_path / "data"


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_tasks_have_their_templates_and_disjoint_splits(output_directory):
    build_data.main([str(output_directory)])
    tasks = {}
    for directory in output_directory.glob("streams/*/*"):
        train, test = read_rows(directory / "train.jsonl"), read_rows(directory / "test.jsonl")
        assert (len(train), len(test), len({row["prompt"] for row in train + test})) == (8, 4, 12)
        assert directory.name == "1-snips" or "dropped" not in str(train + test)
        tasks[directory.name] = {
            ("".join(c for c in row["prompt"] if not c.isdigit()), row["completion"]) for row in train
        }
    assert len(tasks) == 19
    assert tasks["2-credit_cards"] == {("Request: train credit_cards \nIntent:", " ask credit cards")}
    assert tasks["2-scan"] == {("Instruction: train left \nMoves:", " left walk")}
    assert tasks["3-clickbait"] == {
        ("Headline: clickbait \nKind:", " clickbait"),
        ("Headline: non_clickbait \nKind:", " news"),
    }
    assert tasks["4-numersense"] == {("Fill in: Robot  has _ arms.\nNumber:", " two")}
    assert tasks["5-xed"] == {("Line: Line  of  .\nEmotion:", f" {name}") for name in build_data.EMOTIONS.values()}
    assert ("Command: PlayMusic  now in Oslo\nAction:", " play music") in tasks["1-snips"]
    assert tasks["3-music"] == {
        ("Extract the fields as JSON.\nText: PlayMusic  now in Oslo\nJSON:", ' {"city": "Oslo", "time": "now"}')
    }
    question = "What is the sentiment of the following paragraph? Choose one from the option.\nOption: Good, Bad "
    assert tasks["3-imdb"] == {(f"{question}\nTitle: \nText:{' word' * 49}\nAnswer:", " Good")}


def test_facts_and_prose_are_converted(output_directory):
    build_data.main([str(output_directory), "facts", "prose"])
    zsre, counterfact = (read_rows(output_directory / f"facts/{name}.jsonl") for name in ("zsre", "counterfact"))
    assert {row["answer"] for row in zsre} == {"Ada"}
    assert {"prompt": "Who is 3?", "answer": "Ada", "rephrase": "3 is who?", "unrelated": "why?"} in zsre
    assert {"prompt": "3 is in", "answer": "Asia", "rephrase": "3 lies in", "unrelated": "X in"} in counterfact
    assert (output_directory / "prose/wikitext2-valid.txt").read_text() == " = Title = \n"


def test_seed_selects_the_rows_and_a_download_is_reused(output_directory, monkeypatch):
    def build_rows(seed):
        build_data.main([str(output_directory), "intents", "--seed", str(seed)])
        return read_rows(output_directory / "streams/intents/1-banking/train.jsonl")

    first = build_rows(0)
    monkeypatch.setattr(build_data, "BASE_URL", (output_directory / "missing").as_uri())
    assert build_rows(0) == first != build_rows(1)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("CLINC", "missing", "Save that file as"), ("TRAIN_COUNT", 13, "at least 13 distinct rows")],
)
def test_unusable_source_is_reported(output_directory, monkeypatch, capsys, name, value, message):
    monkeypatch.setattr(build_data, name, value)
    with pytest.raises(SystemExit, match="1"):
        build_data.main([str(output_directory), "intents"])
    assert message in capsys.readouterr().err
