"""Build the benchmarks' DATA directory from public repositories on GitHub, whose licences apply to the result.

    python examples/benchmarks/build_data.py DATA [intents skills extraction instructions facts prose]

The result has the sources, templates and sizes of the data behind the published results, but it is another sample of
rows, with filters that were inferred from that data. Expect scores to move by a few points, and record new ones with
`regression.py --record`. DATA/support, which a model wrote, has no public source and is not built.

The downloads have not been run. This is what has been checked:

- Stored copies of CLINC150, NumerSense, XED, O-LoRA's files and a validation file of SNIPS have the formats that are
  parsed here. A copy of WikiText-2 has the length and the ending of the published file.
- Converting SCAN's commands gives every published SCAN row. The paths of its simple split, of the full SNIPS files and
  of the facts, and the formats of the clickbait and fact files, are from documentation and from code that reads them.
- The tests convert small files in each format.
"""

import argparse
import gzip
import json
import random
import re
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any
from urllib.request import urlopen

BASE_URL = "https://raw.githubusercontent.com"
CLINC = "clinc/oos-eval/828f8093932c8fe6ca7936c3d2e52903b1c523de/data"
SNIPS = "sonos/nlu-benchmark/master/2017-06-custom-intent-engines"
SCAN = "brendenlake/SCAN/c4b756cbc010d75c912f16c42c8f15dc6b7e6c8f/simple_split"
CLICKBAIT = "bhargaviparanjape/clickbait/25ce99ba76426ddd7986f4defdde56ff8bbe0a73/dataset"
NUMERSENSE = "INK-USC/NumerSense/8e8a798b27dba845e1bf71158ea02d31dd062a74/data/train.masked.tsv"
XED = "Helsinki-NLP/XED/3cfd061825fddcbefadeb0bb18a5ba2f690701b2/AnnotatedData/en-annotated.tsv"
O_LORA = "cmnfriend/O-LoRA/b51298af353f5846122467f07ef31cf29a61ab1c/CL_Benchmark"
LOCFT = "ICT-STAR/LocFT/51db7854feb3596085051e45bf8b3147bfb0ccb1/data"
WIKITEXT = "pytorch/examples/37ce9402ff0cae48d764d7788810fd2ed8238b25/word_language_model/data/wikitext-2/valid.txt"

PARTS = ("intents", "skills", "extraction", "instructions", "facts", "prose")
TRAIN_COUNT, TEST_COUNT, CB_COUNTS, FACT_COUNTS = 512, 200, (226, 80), {"zsre": 1900, "counterfact": 1000}
MAX_MOVES, MAX_SLOTS, MAX_SLOT_REQUEST_WORDS, MAX_LINE_WORDS, SENTENCE_WORDS = 6, 4, 14, 50, range(4, 19)
DOMAINS = ("banking", "credit_cards", "kitchen_and_dining", "home", "auto_and_commute", "travel")
SLOT_INTENTS = {
    "weather": "GetWeather",
    "restaurant": "BookRestaurant",
    "music": "PlayMusic",
    "search": "SearchCreativeWork",
}
SNIPS_INTENTS = (*SLOT_INTENTS.values(), "AddToPlaylist", "RateBook", "SearchScreeningEvent")
EMOTIONS = {"1": "anger", "4": "fear", "5": "joy", "6": "sadness"}
SENTIMENT_QUESTION = "What is the sentiment of the following paragraph?"
INSTRUCTIONS = {
    "dbpedia": (
        ["TC/dbpedia/test.json"],
        "What is the topic of the following paragraph?",
        "Company, Educational Institution, Artist, Athlete, Office Holder, Mean of Transportation, Building, "
        "Natural Place, Village, Animal, Plant, Album, Film, Written Work",
    ),
    "yelp": (["SC/yelp/train.json"], SENTIMENT_QUESTION, "very negative, negative, neutral, positive, very positive"),
    "imdb": (["SC/IMDB/train.json"], SENTIMENT_QUESTION, "Good, Bad"),
    "cb": (
        ["NLI/CB/train.json", "NLI/CB/test.json"],
        'What is the logical relationship between the "sentence 1" and the "sentence 2"?',
        "entailment, contradiction, neutral",
    ),
}
"""For each task, the files whose rows are pooled and then split, its question and its options."""
FACT_COLUMNS = {
    "zsre": {"prompt": "src", "answer": "alt", "rephrase": "rephrase", "unrelated": "loc"},
    "counterfact": {
        "prompt": "prompt",
        "answer": "target_new",
        "rephrase": "rephrase_prompt",
        "unrelated": "locality_prompt",
    },
}

Rows = list[dict[str, str]]
Task = tuple[Rows, Rows]
"""The training rows and the test rows."""


def normalize_spaces(text: str) -> str:
    return " ".join(text.split())


def create_rows(template: str, pairs: Iterable[Sequence[str]]) -> Rows:
    """Return a row for each pair of a text and its label."""
    return [{"prompt": template.format(normalize_spaces(text)), "completion": f" {label}"} for text, label in pairs]


def convert_scan(lines: Iterable[str]) -> Rows:
    pairs = (line.removeprefix("IN: ").split(" OUT: ") for line in lines)
    moves = ((command, re.sub("I_(TURN_)?", "", actions).lower().split()) for command, actions in pairs)
    return create_rows("Instruction: {}\nMoves:", ((c, " ".join(m)) for c, m in moves if len(m) <= MAX_MOVES))


def write_rows(path: Path, rows: Rows) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    print(f"{path}: {len(rows)} rows")


class DataBuilder:
    """Writes under `output_directory`, and keeps each download in its `sources` directory."""

    def __init__(self, output_directory: Path, seed: int = 0) -> None:
        self.output_directory, self.seed = output_directory, seed

    def _download_file(self, source: str) -> Path:
        path, url = self.output_directory / "sources" / source, f"{BASE_URL}/{source}"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            partial_path = path.with_name(f"{path.name}.partial")
            try:
                with urlopen(url, timeout=60) as response:
                    partial_path.write_bytes(response.read())
            except OSError as error:
                raise OSError(f"cannot download {url}: {error}. Save that file as {path} to continue") from error
            partial_path.replace(path)
        return path

    def _read_text(self, source: str) -> str:
        content = self._download_file(source).read_bytes()
        return (gzip.decompress(content) if source.endswith(".gz") else content).decode(errors="replace")

    def _read_lines(self, source: str) -> list[str]:
        return [line.strip() for line in self._read_text(source).split("\n") if line.strip()]

    def _read_columns(self, source: str) -> list[list[str]]:
        """Return the sentences of ordinary length in a file of two tab-separated columns, each with its label."""
        pairs = (line.rsplit("\t", 1) for line in self._read_lines(source))
        return [pair for pair in pairs if len(pair) == 2 and len(pair[0].split()) in SENTENCE_WORDS]

    def _read_utterances(self, intent: str) -> list[tuple[str, list[tuple[str, str]]]]:
        """Return the text and the slots of each SNIPS request of `intent`."""
        utterances = json.loads(self._read_text(f"{SNIPS}/{intent}/train_{intent}_full.json"))[intent]
        return [
            (
                "".join(span["text"] for span in spans),
                [(span["entity"], normalize_spaces(span["text"])) for span in spans if "entity" in span],
            )
            for spans in (utterance["data"] for utterance in utterances)
        ]

    def _sample_rows(self, rows: Rows, count: int, excluded: Rows | None = None) -> Rows:
        """Return `count` rows with distinct prompts, none of which is in `excluded`."""
        prompts = {row["prompt"] for row in excluded or ()}
        distinct = list({row["prompt"]: row for row in rows if row["prompt"] not in prompts}.values())
        if len(distinct) < count:
            raise ValueError(f"expected at least {count} distinct rows like {rows[:1]}, but got {len(distinct)}")
        return random.Random(self.seed).sample(distinct, count)

    def _split_rows(self, rows: Rows, test_rows: Rows | None = None, counts: Sequence[int] | None = None) -> Task:
        train_count, test_count = counts or (TRAIN_COUNT, TEST_COUNT)
        train = self._sample_rows(rows, train_count)
        return train, self._sample_rows(rows if test_rows is None else test_rows, test_count, train)

    def _write_stream(self, stream: str, tasks: dict[str, Task]) -> None:
        for number, (name, task) in enumerate(tasks.items(), 1):
            for split, rows in zip(("train", "test"), task, strict=True):
                write_rows(self.output_directory / "streams" / stream / f"{number}-{name}" / f"{split}.jsonl", rows)

    def build_intents(self) -> None:
        intents, splits = (json.loads(self._read_text(f"{CLINC}/{name}.json")) for name in ("domains", "data_small"))

        def select_rows(domain: str, split: str) -> Rows:
            pairs = ((text, intent.replace("_", " ")) for text, intent in splits[split] if intent in intents[domain])
            return create_rows("Request: {}\nIntent:", pairs)

        tasks = {name: self._split_rows(select_rows(name, "train"), select_rows(name, "test")) for name in DOMAINS}
        self._write_stream("intents", tasks)

    def build_skills(self) -> None:
        commands = [
            (text, " ".join(re.findall("[A-Z][a-z]+", intent)).lower())
            for intent in SNIPS_INTENTS
            for text, _ in self._read_utterances(intent)
        ]
        scan = (convert_scan(self._read_lines(f"{SCAN}/tasks_{split}_simple.txt")) for split in ("train", "test"))
        headlines = [
            (line, label)
            for name, label in (("clickbait", "clickbait"), ("non_clickbait", "news"))
            for line in self._read_lines(f"{CLICKBAIT}/{name}_data.gz")
        ]
        sentences = [(text.replace("<mask>", "_"), word) for text, word in self._read_columns(NUMERSENSE)]
        tasks = {
            "snips": self._split_rows(create_rows("Command: {}\nAction:", commands)),
            "scan": self._split_rows(*scan),
            "clickbait": self._split_rows(create_rows("Headline: {}\nKind:", headlines)),
            "numersense": self._split_rows(create_rows("Fill in: {}\nNumber:", sentences)),
            "xed": self._create_emotion_task(),
        }
        self._write_stream("skills", tasks)

    def _create_emotion_task(self) -> Task:
        """Each emotion has as many rows, and a line with several labels is skipped."""
        labels, counts = dict(self._read_columns(XED)), [count // len(EMOTIONS) for count in (TRAIN_COUNT, TEST_COUNT)]
        train, test = [], []
        for number, emotion in EMOTIONS.items():
            pairs = ((text, emotion) for text, label in labels.items() if label == number)
            own_train, own_test = self._split_rows(create_rows("Line: {}\nEmotion:", pairs), counts=counts)
            train, test = train + own_train, test + own_test
        return self._sample_rows(train, len(train)), self._sample_rows(test, len(test))

    def build_extraction(self) -> None:
        tasks = {}
        for name, intent in SLOT_INTENTS.items():
            pairs = [
                (text, json.dumps(dict(slots), sort_keys=True))
                for text, slots in self._read_utterances(intent)
                if text.isascii() and len(text.split()) <= MAX_SLOT_REQUEST_WORDS
                if 0 < len(slots) == len(dict(slots)) <= MAX_SLOTS
            ]
            tasks[name] = self._split_rows(create_rows("Extract the fields as JSON.\nText: {}\nJSON:", pairs))
        self._write_stream("extraction", tasks)

    def build_instructions(self) -> None:
        tasks = {}
        for name, (files, question, options) in INSTRUCTIONS.items():
            rows = []
            for item in (item for file in files for item in json.loads(self._read_text(f"{O_LORA}/{file}"))):
                lines = [" ".join(line.split()[:MAX_LINE_WORDS]) for line in item["sentence"].strip().split("\n")]
                prompt = "\n".join(
                    [f"{question} Choose one from the option.", f"Option: {options} ", *lines, "Answer:"]
                )
                rows.append({"prompt": prompt, "completion": f" {item['label']}"})
            tasks[name] = self._split_rows(rows, counts=CB_COUNTS if name == "cb" else None)
        self._write_stream("instructions", tasks)

    def build_facts(self) -> None:
        for name, columns in FACT_COLUMNS.items():
            items: list[dict[str, Any]] = json.loads(self._read_text(f"{LOCFT}/{name}/{name}_3k.json"))
            rows = [{column: item[field].strip() for column, field in columns.items()} for item in items]
            rows = [row for row in rows if all(row.values())]
            for row in rows if name == "zsre" else ():
                row["unrelated"] = row["unrelated"].removeprefix("nq question: ").rstrip("?") + "?"
            write_rows(self.output_directory / "facts" / f"{name}.jsonl", self._sample_rows(rows, FACT_COUNTS[name]))

    def build_prose(self) -> None:
        (directory := self.output_directory / "prose").mkdir(parents=True, exist_ok=True)
        shutil.copyfile(self._download_file(WIKITEXT), directory / "wikitext2-valid.txt")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("parts", nargs="*", choices=PARTS, metavar="PART", help="by default all")
    parser.add_argument("--seed", type=int, default=0, help="selects the rows")
    options = parser.parse_args(arguments)
    for part in options.parts or PARTS:
        try:
            getattr(DataBuilder(options.data, options.seed), f"build_{part}")()
        except (OSError, ValueError, KeyError) as error:
            parser.exit(1, f"cannot build {part}: {type(error).__name__}: {error}\n")


if __name__ == "__main__":
    main()
