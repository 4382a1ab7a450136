"""Train two tasks, crystallize the first into a LoRA, and add the second to that LoRA.

python examples/crystallize.py
python examples/crystallize.py --out crystals    # keep the adapters
"""

import argparse
import tempfile
from pathlib import Path

from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from peft_rce import crystallize
from peft_rce.data.tasks import make_task
from peft_rce.evaluation import exact_match
from peft_rce.training import TrainingSettings, train


def main(base: str, output_directory: Path, row_count: int) -> None:
    tokenizer = AutoTokenizer.from_pretrained(base)
    orders, flights = tasks = [make_task(name, train_rows=row_count) for name in ("orders", "flights")]

    def load_adapter(adapter: Path) -> PeftModel:
        return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, dtype="float32"), adapter)

    def print_accuracy(label: str, model: PeftModel | PreTrainedModel) -> None:
        scores = {task.name: exact_match(model, tokenizer, task.test, predictions=False).accuracy for task in tasks}
        print(f"{label:24}", *(f"{name} {score:4.0%}" for name, score in scores.items()), sep="   ")

    settings = TrainingSettings(epochs=1)
    train(base, orders.train, output_directory / "first", settings=settings)
    train(base, flights.train, output_directory / "library", start_from=output_directory / "first", settings=settings)
    model = load_adapter(output_directory / "library")
    print_accuracy("routed concepts", model)

    # Without allow_lossy, a LoRA that is far from the routed model raises LossyError. Here the report says so instead.
    first = crystallize(model, orders.train, tokenizer, allow_lossy=True)
    first.save_pretrained(output_directory / "orders")
    print(first.report)
    print_accuracy("a LoRA of orders", load_adapter(output_directory / "orders"))

    both = crystallize(
        model, flights.train, tokenizer, replay=orders.train, into=output_directory / "orders", allow_lossy=True
    )
    both.save_pretrained(output_directory / "both")
    print(both.report)
    print_accuracy("merged into the weights", load_adapter(output_directory / "both").merge_and_unload())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rows", type=int, default=192, help="training rows for each task")
    parser.add_argument("--out", type=Path, help="a new directory in which to keep the adapters")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        main(arguments.model, arguments.out or Path(directory), arguments.rows)
