"""Text generation and its stop tokens. It leaves the state of a model unchanged."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..data import DataError, Turns, encode_prompt
from ..data.cells import parse_text
from ..data.messages import create_message
from ..data.templates import get_chat_template
from ..evolution.runner import pad_sequences
from ..loading import get_context_length
from ..utils.validation import require_at_least


@contextmanager
def use_evaluation_mode(model: torch.nn.Module) -> Iterator[None]:
    """Run `model` in evaluation mode without gradients.

    On exit, each module's `training` flag is restored, and also each `requires_grad`, which `disable_adapter` changes.
    """
    modes = [(module, module.training) for module in model.modules()]
    flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training
        for parameter, requires_grad in flags:
            parameter.requires_grad_(requires_grad)


def get_stop_token_ids(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, *, chat: bool) -> set[int]:
    """Return the ids of the EOS tokens and, with `chat`, of the token with which the template ends a turn."""
    configured = model.generation_config.eos_token_id
    template_id = get_chat_template(tokenizer).stop_token_id if chat else None
    stop_ids = {tokenizer.eos_token_id, template_id, *(configured if isinstance(configured, list) else [configured])}
    if stop_ids == {None}:
        raise DataError("neither the tokenizer nor the model has an EOS token")
    return {token_id for token_id in stop_ids if token_id is not None}


def generate_token_ids(
    model: PreTrainedModel,
    prompts: Sequence[list[int]],
    stop_ids: Collection[int],
    max_new_tokens: int,
    **kwargs: object,
) -> list[list[int]]:
    """Return each prompt's continuation, including its stop token. Decoding is greedy unless `kwargs` override it."""
    inputs = {name: tensor.to(model.device) for name, tensor in pad_sequences(list(prompts), left=True).items()}
    # A model's own generation config often enables sampling or penalties.
    options = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0, **kwargs}
    sequences = model.generate(
        **inputs, max_new_tokens=max_new_tokens, eos_token_id=sorted(stop_ids), pad_token_id=min(stop_ids), **options
    )
    continuations = sequences[:, inputs["input_ids"].shape[1] :].tolist()
    return [
        ids[: next((index + 1 for index, token in enumerate(ids) if token in stop_ids), None)] for ids in continuations
    ]


def generate_greedy(
    model: PreTrainedModel, prompts: Sequence[list[int]], stop_ids: Collection[int], max_new_tokens: int
) -> list[list[int]]:
    """Return the greedy continuation of each prompt, limited to the model's context length."""
    prompt_length = max(map(len, prompts))
    context_length = get_context_length(model.config) or prompt_length + max_new_tokens
    if prompt_length >= context_length:
        raise DataError(f"`prompt` has {prompt_length} tokens, which fills the model's context of {context_length}")
    with use_evaluation_mode(model):
        return generate_token_ids(model, prompts, stop_ids, min(max_new_tokens, context_length - prompt_length))


def decode_continuation(tokenizer: PreTrainedTokenizerBase, prompt: list[int], continuation: list[int]) -> str:
    """Return the text of `continuation`. Decoded alone, it would lose its leading space under SentencePiece."""
    prompt_text, text = (
        tokenizer.decode(ids, clean_up_tokenization_spaces=False) for ids in (prompt, prompt + continuation)
    )
    return text[len(prompt_text) :]


def encode_user_prompt(prompt: Turns, tokenizer: PreTrainedTokenizerBase, *, chat: bool) -> list[int]:
    """Return the ids of `prompt`, or raise `DataError` if it is empty. With `chat`, a string is a user turn."""
    if not (prompt if isinstance(prompt, list) else parse_text(prompt, "`prompt`")):
        raise DataError("`prompt` is empty")
    return encode_prompt([create_message("user", prompt)] if chat and isinstance(prompt, str) else prompt, tokenizer)


def generate(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompt: str,
    *,
    chat: bool = False,
    max_new_tokens: int = 128,
) -> str:
    """Return the greedy completion of a prompt.

    Args:
        model: The model.
        tokenizer: The model's tokenizer.
        prompt: The text to complete.
        chat: Whether to render `prompt` as a user turn with the chat template.
        max_new_tokens: The maximum length of the completion.

    Returns:
        The completion, without its stop token or the chat template's markup.

    Raises:
        DataError: If `prompt` is empty or fills the model's context.
        ValueError: If `max_new_tokens` is less than 1.
    """
    require_at_least("max_new_tokens", max_new_tokens, 1)
    ids = encode_user_prompt(prompt, tokenizer, chat=chat)
    stop_ids = get_stop_token_ids(model, tokenizer, chat=chat)
    [continuation] = generate_greedy(model, [ids], stop_ids, max_new_tokens)
    text = decode_continuation(tokenizer, ids, [token for token in continuation if token not in stop_ids])
    return get_chat_template(tokenizer).extract_content(text) if chat else text
