"""Two tasks in words that a tiny model learns, and stock PEFT as the judge of what is saved."""

import random

import torch
from peft import PeftModel

from peft_rce.crystallization import CrystalSettings
from peft_rce.data import IGNORE_INDEX, Collator, encode_rows
from tests.learning import create_base_model, create_optimizer, run_steps
from tests.tiny import create_tiny_tokenizer

TOKENIZER = create_tiny_tokenizer()
TASKS = {
    "colours": ("Question:", "one two three four five six", {"cat": "red", "dog": "green", "sky": "blue"}),
    "ways": ("walk", "seven eight nine user system hi", {"yes": "north", "no": "south", "there": "west"}),
}
QUICK = CrystalSettings(epsilon=1e3, max_kl=0.5, epochs=0.25, max_tokens=600)
"""A random model has no text that it finds usual, so its Fisher is far above a trained one's."""


def rows_of(task, count=96, seed=0):
    (opening, words, answers), rng = TASKS[task], random.Random(seed)
    rows = []
    for _ in range(count):
        key, filling = rng.choice(list(answers)), rng.choices(words.split(), k=rng.randint(2, 4))
        rows.append({"prompt": " ".join([opening, *filling, key]), "completion": f" {answers[key]}"})
    return rows


def base(model_type="llama", **options):
    return create_base_model(model_type, **{"intermediate_size": 128} | options)


def batch_of(rows):
    return Collator(TOKENIZER)(list(encode_rows(rows, TOKENIZER)))


def teach(model, task, steps=40, **options):
    batches = (batch_of(rows_of(task, 8, seed=step + 1)) for step in range(steps))
    return run_steps(model, create_optimizer(model, **options), batches)


def stock(path, model_type="llama", **options):
    return PeftModel.from_pretrained(base(model_type, **options), path).eval()


@torch.no_grad()
def answers(model, rows):
    """The log-probabilities at the answer tokens of each row."""
    batch = batch_of(rows)
    label_mask = batch.pop("labels")[:, 1:] != IGNORE_INDEX
    return list(model(**batch).logits[:, :-1].float().log_softmax(-1)[label_mask].split(label_mask.sum(1).tolist()))


def accuracy(model, task):
    rows = rows_of(task, 48, seed=999)
    expected = [labels[labels != IGNORE_INDEX] for labels in batch_of(rows)["labels"]]
    return sum(torch.equal(got.argmax(-1), want) for got, want in zip(answers(model, rows), expected, strict=True)) / 48


def weight_changes(model):
    """The dense change of each module, as PEFT computes it."""
    modules = model.get_base_model().named_modules()
    return {name: m.get_delta_weight("default").detach() for name, m in modules if hasattr(m, "lora_A")}
