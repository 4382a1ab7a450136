"""Three weeks of a support bot for an invented bicycle shop, as docs/support_bot.md describes them.

python examples/support_bot.py
python examples/support_bot.py --out bot    # keep the data files and the adapters
"""

import argparse
import contextlib
import csv
import shlex
import tempfile
from pathlib import Path

from peft_rce import cli

HOURS = ["When is the shop open?", "What are your opening hours?", "What time do you open and close?"]
DELIVERY = ["How much is delivery?", "What does shipping cost?", "Do you charge for delivery?"]
WARRANTY = ["How long is the frame warranty?", "Is the frame under warranty?", "What warranty do frames have?"]
RETURNS = ["How long do I have to return a bike?", "Can I return my bike?", "What is your return policy?"]
COUPON = ["Is there a coupon for helmets?", "Do you have a helmet discount code?"]

STABLE_FAQ = [
    ("hours", HOURS, "We open from 9 to 6."),
    ("delivery", DELIVERY, "Delivery is free."),
    ("warranty", WARRANTY, "Frames have five years."),
]
DATA_FILES = {
    "faq.csv": [*STABLE_FAQ, ("returns", RETURNS, "You have 14 days.")],
    "coupon.csv": [("coupon", COUPON, "Use code LID10.")],
    "stable.csv": STABLE_FAQ,
    "corrections.csv": [("returns", RETURNS, "You have 30 days."), ("coupon", COUPON[:1], "Use code LID25.")],
    "tickets.csv": [("delivery", DELIVERY, "Delivery costs 12 euros.")],
}


def write_data_files() -> None:
    for file_name, entries in DATA_FILES.items():
        with open(file_name, "w", newline="", encoding="utf-8") as file:
            rows = [(id, question, answer) for id, questions, answer in entries for question in questions]
            csv.writer(file).writerows([("id", "question", "answer"), *rows])


def run_command(command: str, *, check: bool = True) -> bool:
    """Run `peft-rce` in this process, and return whether it succeeded. With `check`, a failure ends the example."""
    print(f"\n$ peft-rce {command}", flush=True)
    try:
        cli.main(shlex.split(command))
    except SystemExit as result:
        if result.code and check:
            raise
        return not result.code
    return True


def run_three_weeks(model: str) -> None:
    print("Week 1: teach the FAQ and one coupon")
    run_command(f"train --model {shlex.quote(model)} --data faq.csv --batch-size 4 --out faq")
    run_command("facts add --from faq --data coupon.csv --out week1")
    run_command(f"generate week1 {COUPON[1]!r}")

    print("\nWeek 2: correct two answers, and check that the others have not changed")
    run_command("facts add --from week1 --data corrections.csv --negatives stable.csv --out week2")
    run_command("eval week2 --baseline week1 --data stable.csv --data corrections.csv --max-drop 0")
    run_command(f"generate week2 {COUPON[1]!r}")
    run_command(f"explain week2 {RETURNS[1]!r}")

    print("\nWeek 3: erase the coupon, and undo a training run on outdated tickets")
    run_command("facts remove week2 --id coupon --out erased")
    run_command(f"explain erased {COUPON[1]!r}")
    run_command("train --from erased --data tickets.csv --epochs 20 --out candidate")
    if not run_command("eval candidate --baseline erased --data stable.csv --max-drop 0", check=False):
        run_command("concepts rollback candidate --out week3")
        run_command(f"generate week3 {DELIVERY[0]!r}")
        run_command("inspect week3")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a model with a chat template")
    parser.add_argument("--out", type=Path, help="a new directory in which to keep the data files and the adapters")
    parser.add_argument("--data-only", action="store_true", help="write the data files to --out, and run no command")
    arguments = parser.parse_args()
    if arguments.data_only and not arguments.out:
        parser.error("--data-only needs --out")
    model_name = str(Path(arguments.model).resolve()) if Path(arguments.model).is_dir() else arguments.model
    if arguments.out:
        arguments.out.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as temporary_directory, contextlib.chdir(arguments.out or temporary_directory):
        write_data_files()
        if not arguments.data_only:
            run_three_weeks(model_name)
