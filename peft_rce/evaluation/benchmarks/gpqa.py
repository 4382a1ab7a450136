"""GPQA: multiple choice among four shuffled answers."""

from .harness import create_problems
from .problems import LoadOptions, Suite
from .records import read_table, select_text_columns

SUBSETS = ("gpqa_diamond", "gpqa_main", "gpqa_extended")
_COLUMNS = ("Question", "Correct Answer", "Incorrect Answer 1", "Incorrect Answer 2", "Incorrect Answer 3")


def load_gpqa(options: LoadOptions) -> Suite:
    subset, variant = options.subset or SUBSETS[0], "cot_zeroshot" if options.cot else "zeroshot"
    table = read_table(options.data, "Idavidrein/gpqa", subset, _COLUMNS, name=subset, split="train")
    records = select_text_columns(table, _COLUMNS, options.limit)
    return Suite(create_problems(f"gpqa/{variant}", f"{subset}_{variant}", records, options))
