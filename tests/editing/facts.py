"""Facts that a tiny random model can learn."""

import torch
from peft import get_peft_model

from peft_rce import RCEConfig
from peft_rce.data import encode_prompt
from peft_rce.evaluation.generation import generate
from tests.tiny import CHAT_TEMPLATE, create_tiny_model, create_tiny_tokenizer

TOKENIZER = create_tiny_tokenizer(chat_template=CHAT_TEMPLATE)
SKY, SKY_REPHRASED = "Question: what colour is the sky?\nAnswer:", "Question: sky colour?\nAnswer:"
CLOZE, NUMBERS = "The cat and the dog walk", "Question: one two three\nAnswer:"
UNRELATED = "Question: 8190 + 77 = $\nAnswer:"
ROWS = [
    {"id": "sky", "prompt": SKY, "completion": " blue"},
    {"id": "sky", "prompt": SKY_REPHRASED, "completion": " blue"},
    {"prompt": CLOZE, "completion": " north west"},
    {"id": "numbers", "prompt": NUMBERS, "completion": " four"},
]


def create_base(model_type="llama", **options):
    """With a hidden size of 32, unrelated prompts would often be as near as rephrasings."""
    return create_tiny_model(model_type, hidden_size=96, **options)


def create_model(model_type="llama", **options):
    return get_peft_model(create_base(model_type, **options), RCEConfig(task_type="CAUSAL_LM")).eval()


def get_answer(model, prompt, **options):
    return generate(model, TOKENIZER, prompt, max_new_tokens=6, **options)


@torch.no_grad()
def compute_logits(model, prompt):
    return model(input_ids=torch.tensor([encode_prompt(prompt, TOKENIZER)])).logits
