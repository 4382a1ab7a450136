"""Tasks that a tiny random model learns in a second, and a hand-written loop."""

import torch
from peft import get_peft_model

from peft_rce import RCEConfig
from peft_rce.modeling.context import context
from peft_rce.modeling.generation_state import Generation
from tests.tiny import create_tiny_model

PROMPT_LENGTH = 7
LEARNING_RATE = 1e-2


def create_task_batch(task, count, *, seed=0, shift=0):
    """Return `count` examples of `task` (0 to 5). The prompt's last token selects one of four completions."""
    generator = torch.Generator().manual_seed(1000 * task + seed)
    low = 20 + 20 * task
    body = torch.randint(low, low + 8, (count, PROMPT_LENGTH - 2), generator=generator)
    last = torch.randint(low + 8, low + 12, (count, 1), generator=generator)
    start, stop = torch.full((count, 1), low + 12), torch.ones(count, 1, dtype=torch.long)
    ids = torch.cat([start, body, last, last + 150 + shift, stop], dim=1)
    return {"input_ids": ids, "labels": ids.masked_fill(torch.arange(PROMPT_LENGTH + 2) < PROMPT_LENGTH, -100)}


def create_base_model(model_type="llama", **options):
    """Return a tiny model whose upper layers still encode the current token, as those of a trained model do."""
    model = create_tiny_model(model_type, **options)
    with torch.no_grad():
        model.get_input_embeddings().weight *= 25
    return model


def create_rce_model(model_type="llama", **settings):
    return get_peft_model(create_base_model(model_type), RCEConfig(task_type="CAUSAL_LM", **settings))


def create_optimizer(model, rate=LEARNING_RATE, **options):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], rate, **options)


def run_steps(model, optimizer, batches):
    model.train()
    for batch in batches:
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def train_task(model, task, steps=40, *, shift=0, seed=1, **options):
    """Train for one run on `task`, with a new optimizer."""
    batches = (create_task_batch(task, 8, seed=100 * seed + step, shift=shift) for step in range(steps))
    return run_steps(model, create_optimizer(model, **options), batches)


@torch.no_grad()
def compute_logits(model, ids, **inputs):
    return model(input_ids=ids, **inputs).logits


def compute_reply_logits(model, prompt_ids, reply_ids):
    """Return the logits that predict `reply_ids`, from one uncached pass that knows where the prompt ends."""
    context.generation = Generation(False, len(prompt_ids), 1, False)
    try:
        return compute_logits(model, torch.tensor([prompt_ids + reply_ids]))[0, len(prompt_ids) - 1 : -1]
    finally:
        context.generation = None


def compute_accuracy(model, task, *, shift=0):
    ids = create_task_batch(task, 64, shift=shift)["input_ids"]
    return (compute_logits(model, ids)[:, PROMPT_LENGTH - 1].argmax(-1) == ids[:, PROMPT_LENGTH]).float().mean().item()
