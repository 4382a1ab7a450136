"""Reading of data files, and their conversion to batches of tokens.

rows = read_rows("train.jsonl")            # or a Hub id, a Dataset, a list of dicts
examples = encode_rows(rows, tokenizer)    # a map-style dataset of input_ids and labels
batch = Collator(tokenizer)([examples[0], examples[1]])

The command line's help imports this package, so large libraries are imported where they are used.
"""

from .collator import Collator
from .columns import Columns
from .encoding import IGNORE_INDEX, encode_prompt
from .errors import DataError, ReasonCounter
from .examples import MAX_LENGTH, Example, Examples, encode_rows
from .messages import Message
from .rows import Row, Rows, Turns, read_prompts, read_rows
from .sources import Source

__all__ = [
    "IGNORE_INDEX",
    "MAX_LENGTH",
    "Collator",
    "Columns",
    "DataError",
    "Example",
    "Examples",
    "Message",
    "ReasonCounter",
    "Row",
    "Rows",
    "Source",
    "Turns",
    "encode_prompt",
    "encode_rows",
    "read_prompts",
    "read_rows",
]
