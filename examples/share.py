"""Two people each teach a model a task. A third joins their libraries, with no data and no training.

python examples/share.py
python examples/share.py --push YOUR_NAME/tasks    # also upload the result, privately, and load it back
"""

import argparse
import tempfile
from pathlib import Path

from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import peft_rce
from peft_rce.data.tasks import make_task
from peft_rce.evaluation import exact_match
from peft_rce.training import TrainingSettings, train


def share_libraries(base: str, output_directory: Path, rows: int, repo_id: str | None) -> None:
    tokenizer = AutoTokenizer.from_pretrained(base)
    tasks = [make_task(name, train_rows=rows) for name in ("orders", "flights")]

    def load_adapter(adapter: Path | str) -> PeftModel:
        return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, dtype="float32"), adapter)

    def print_accuracy(label: str, model: PeftModel) -> None:
        scores = {task.name: exact_match(model, tokenizer, task.test, predictions=False).accuracy for task in tasks}
        print(f"{label:16}", *(f"{name} {score:4.0%}" for name, score in scores.items()), model.concepts, sep="   ")

    for task in tasks:
        train(base, task.train, output_directory / task.name, settings=TrainingSettings(epochs=1))

    model = load_adapter(output_directory / "orders")
    print_accuracy("orders alone", model)
    flights = model.concepts.add(output_directory / "flights")
    model.concepts.rename(flights[0].id, "flights")
    print_accuracy("flights added", model)
    print_accuracy("flights exported", load_adapter(model.concepts.export(output_directory / "exported", flights)))

    # The same combination of files, which loads no model.
    peft_rce.combine([output_directory / "orders", output_directory / "exported"], output_directory / "combined")
    print_accuracy("combined", load_adapter(output_directory / "combined"))

    if repo_id:
        print(model.push_to_hub(repo_id, private=True))
        print_accuracy("from the Hub", load_adapter(repo_id))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="the base model")
    parser.add_argument("--rows", type=int, default=400, help="training rows for each task")
    parser.add_argument("--push", metavar="REPO", help="a repository for the joined library")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        share_libraries(options.model, Path(temporary_directory), options.rows, options.push)
