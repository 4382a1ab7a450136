"""Built-in text that no task is about. It defines the key space, and supplies the negative examples of keys."""

import logging
import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib.resources import files
from itertools import cycle, takewhile
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..concepts.device import use_plain_tensors
from ..concepts.library import Library
from ..data import DataError, encode_prompt
from ..routing.space import KeySpace
from ..utils.distributed import broadcast_object
from .prompts import PromptParts, encode_text, pool_sequences, replace_request
from .runner import Runner

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

_RANDOM_SEQUENCE_COUNT, _RANDOM_LENGTH, _FIRST_TOKEN_COUNT = 192, 32, 256
_REQUEST_STRIDE, _REPLY_WORD_COUNT = 4, 10
_SCALE_PASSAGE_COUNT = 8
_OTHER_TEMPLATE_FRACTION = 0.5
_SYSTEM_PROMPT = "You are a helpful assistant."
TEMPLATES = (
    "Question: {}\nAnswer:",
    "Q: {}\nA:",
    "User: {}\nAssistant:",
    "Input: {}\nOutput:",
    "Text: {}\nTopic:",
    "Message: {}\nReply:",
    "{}",
    "Sentence: {}\nLabel:",
    "Problem: {}\nSolution:",
    "### Task:\n{}\n\n### Response:\n",
    "Query: {}\nResult:",
    "Note: {}\nSummary:",
    "Post: {}\nCategory:",
    "Customer: {}\nAgent:",
    "Prompt: {}\nType:",
    "{}\n",
)


@cache
def read_requests() -> list[str]:
    """Return short questions and commands. A model wrote them."""
    return files(__package__).joinpath("requests.txt").read_text(encoding="utf-8").splitlines()


@cache
def read_passages() -> list[str]:
    """Return paragraphs of prose. A model wrote them."""
    return files(__package__).joinpath("passages.txt").read_text(encoding="utf-8").splitlines()


def _sample_random_ids(runner: Runner, length: int, rng: random.Random) -> list[int]:
    return rng.choices(range(runner.vocab_size), k=min(length, runner.context_length))


def _encode_generic(text: str, runner: Runner, tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    return tokenizer(text, verbose=False)["input_ids"][: runner.context_length]


def sample_passage(runner: Runner, rng: random.Random) -> list[int]:
    """Return a passage, or random tokens if the model has no tokenizer."""
    if (tokenizer := runner.tokenizer) is None:
        return _sample_random_ids(runner, _RANDOM_LENGTH, rng)
    return _encode_generic(rng.choice(read_passages()), runner, tokenizer)


def sample_negative_prompt(parts: PromptParts, runner: Runner, rng: random.Random) -> list[int]:
    """Return an unrelated request in the template of `parts`, or at times in another plain-text template."""
    if (tokenizer := runner.tokenizer) is None:
        return _sample_random_ids(runner, len(parts.request), rng)
    request = rng.choice(read_requests())
    if not parts.is_chat and rng.random() < _OTHER_TEMPLATE_FRACTION:
        return _encode_generic(rng.choice(TEMPLATES).format(request), runner, tokenizer)
    return replace_request(parts, request, tokenizer)


def create_generic_sequences(tokenizer: "PreTrainedTokenizerBase", max_length: int) -> list[list[int]]:
    """Return the passages, and some requests in many templates, each followed by a few words in place of a reply."""
    rng, sequences = random.Random(0), [tokenizer(passage, verbose=False)["input_ids"] for passage in read_passages()]
    for index, (request, template) in enumerate(zip(read_requests()[::_REQUEST_STRIDE], cycle(TEMPLATES))):
        is_chat = bool(tokenizer.chat_template) and index % 2
        prompt = [{"role": "user", "content": request}] if is_chat else template.format(request)
        reply = ("" if is_chat else " ") + " ".join(rng.choice(read_passages()).split()[:_REPLY_WORD_COUNT])
        sequences.append(encode_prompt(prompt, tokenizer) + encode_text(reply, tokenizer))
    return [sequence[-max_length:] for sequence in sequences]


def compute_generic_states(runner: Runner, layers: Sequence[int]) -> Tensor:
    """Return the inputs (len(layers), p, d) of `layers` for a few passages, without their first tokens."""
    rng = random.Random(0)
    found = runner.compute_states([sample_passage(runner, rng) for _ in range(_SCALE_PASSAGE_COUNT)], layers)
    device = found[0][layers[0]].device
    return torch.stack([torch.cat([states[layer][1:].to(device) for states in found]) for layer in layers])


def add_key_space(library: Library, runner: Runner) -> Library:
    """Return `library` with a key space that has the runner's delimiters, or the same object if it has one already."""
    space = library.space or broadcast_object(_fit_key_space(library, runner))
    space = space.add_delimiters(*runner.find_delimiters())
    library = library if space is library.space else replace(library, space=space)
    if space.default_system is not None or runner.tokenizer is None or not space.formats:
        return library
    with use_plain_tensors(torch.device("cpu")):
        default_system = broadcast_object(_compute_default_system(library, runner, runner.tokenizer))
    return replace(library, space=replace(space, default_system=default_system))


def _compute_default_system(library: Library, runner: Runner, tokenizer: "PreTrainedTokenizerBase") -> Tensor:
    """Return the feature of the system prompt that the template writes by itself, which is zero if there is none."""
    assert library.space is not None
    with suppress(DataError):
        prompt = encode_prompt([{"role": "user", "content": "A"}], tokenizer)[-runner.context_length :]
        return next(pool_sequences(runner, library, [prompt])).features.system.sum(0).cpu()
    return torch.zeros(library.space.short_size)


def _encode_space_corpus(runner: Runner, rng: random.Random) -> list[tuple[list[int], int]]:
    """Return generic sequences, each with the offset of the first token that the key space is fitted to."""
    if (tokenizer := runner.tokenizer) is None:
        return [(_sample_random_ids(runner, _RANDOM_LENGTH, rng), 1) for _ in range(_RANDOM_SEQUENCE_COUNT)]
    requests, corpus = read_requests(), []
    # A chat template shifts all states of a turn in one direction. Unless the whitening discounts that direction,
    # unrelated requests look alike.
    if opening := _encode_chat_opening(tokenizer)[-runner.context_length // 2 :]:
        turns = (opening + encode_text(request, tokenizer) for request in requests[1::2])
        corpus, requests = [(turn[: runner.context_length], len(opening)) for turn in turns], requests[::2]
    texts = [template.format(request) for request, template in zip(requests, cycle(TEMPLATES))] + read_passages()
    return corpus + [(_encode_generic(text, runner, tokenizer), 1) for text in texts]


def _encode_chat_opening(tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    """Return the tokens before the content of the first user turn, or none without a usable chat template."""
    for history in ([{"role": "system", "content": _SYSTEM_PROMPT}], []) if tokenizer.chat_template else ():
        with suppress(DataError):
            first, second = (encode_prompt([*history, {"role": "user", "content": c}], tokenizer) for c in "A7")
            return [pair[0] for pair in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]
    return []


def _fit_key_space(library: Library, runner: Runner) -> KeySpace:
    logger.info("fitting the key space to built-in text, which is done once for a library")
    rng = random.Random(0)
    first_tokens = [_sample_random_ids(runner, 1, rng) for _ in range(_FIRST_TOKEN_COUNT)]
    sequences, offsets = zip(*_encode_space_corpus(runner, rng), strict=True)
    # A mean of a few embeddings can be inverted to its tokens, so the input of layer 0 is never read.
    layer = max(min(runner.key_layer, library.layout.target_layers[0]), 1)
    with use_plain_tensors(torch.device("cpu")):
        states = [found[layer] for found in runner.compute_states([*first_tokens, *sequences], [layer])]
        with use_plain_tensors(states[0].device):
            later_states = [state[start:] for state, start in zip(states[len(first_tokens) :], offsets, strict=True)]
            return KeySpace.from_states(layer, torch.cat(later_states), torch.cat(states[: len(first_tokens)]))
