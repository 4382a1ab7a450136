"""The user's negatives: prompts that must keep their current answer through this update and later ones."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..concepts.concept import KeyGate
from ..concepts.library import Library
from ..data import Turns, encode_prompt
from ..data.messages import create_message
from ..routing.exclusion import Negatives, concatenate_negatives, exclude_requests
from ..routing.features import Requests
from ..routing.keys import THRESHOLD_NAMES, RoutingKeys
from ..routing.table import MAX_THRESHOLD, KeyTable
from .prompts import pool_sequences
from .runner import Runner
from .supersession import have_same_prompts

logger = logging.getLogger(__name__)

_MIN_VETO_SIMILARITY, _VETO_MARGIN, _NEAREST_PROMPT_FRACTION = 0.85, 0.01, 0.75


class NegativePrompts(NamedTuple):
    """The tokens at which no new key may accept, and by the index of its last token, the ids of each prompt."""

    requests: Requests
    prompts: dict[int, list[int]]


def compute_negative_prompts(runner: Runner, library: Library, prompts: Sequence[Turns]) -> NegativePrompts:
    """Return the features of `prompts`, of which a string is both a plain prompt and a user's message.

    A prompt without a chat template contributes every token, because a key can accept before its end.
    """
    assert library.space is not None and runner.tokenizer is not None
    variants = [*prompts, *([create_message("user", prompt)] for prompt in prompts if isinstance(prompt, str))]
    sequences = [encode_prompt(prompt, runner.tokenizer)[-runner.context_length :] for prompt in variants]
    features, masks, ends, token_count = [], [], {}, 0
    for sequence, pooled in zip(sequences, pool_sequences(runner, library, sequences), strict=True):
        replies = pooled.turns.reply_start.nonzero()[-1:, 0]
        index = replies if len(replies) else slice(None)
        features.append(pooled.features.pack_vectors()[index])
        masks.append(pooled.turns.reply_start[index])
        token_count += len(masks[-1])
        ends[token_count - 1] = sequence[: int(replies) + 1] if len(replies) else sequence
    return NegativePrompts(Requests(library.space.unpack_features(torch.cat(features)), torch.cat(masks)), ends)


def exclude_negatives(
    runner: Runner,
    library: Library,
    keys: RoutingKeys,
    negatives: NegativePrompts | None,
    *,
    is_fact: bool,
    run: int = 0,
) -> tuple[RoutingKeys, Library]:
    """Return new `keys` that reject `negatives` and the stored ones, and the library that stores both."""
    space, keys = library.space, _exclude_stored(library, keys, is_fact=is_fact)
    assert space is not None
    if negatives is None:
        return keys, library
    requests, ends = negatives.requests, list(negatives.prompts)
    if space.encoder is not None:
        found = runner.encode_prompts(space, list(negatives.prompts.values()))
        embeddings = found.new_zeros(len(requests.reply_mask), *found.shape[1:]).index_copy(
            0, torch.tensor(ends), found
        )
        requests = requests._replace(embeddings=embeddings.to(requests.reply_mask.device))
    # The features of consecutive tokens would give the text away, so only those that matter are stored.
    is_stored = _find_accepted(keys, requests, is_fact=is_fact)
    is_stored[ends] = True
    stored = concatenate_negatives(library.negatives, Negatives.from_requests(requests.select_rows(is_stored), run))
    return exclude_requests(keys, requests, is_fact=is_fact), replace(library, negatives=stored)


def _exclude_stored(library: Library, keys: RoutingKeys, *, is_fact: bool) -> RoutingKeys:
    """Return `keys`, of which the narrow ones reject the stored negatives. Those of tasks need `create_vetoes`."""
    if library.negatives is None or library.space is None:
        return keys
    excluded = exclude_requests(keys, library.negatives.to_requests(library.space.feature_sizes), is_fact=is_fact)
    return keys.replace_where(keys.is_narrow > 0, excluded)


def _find_accepted(keys: RoutingKeys, requests: Requests, *, is_fact: bool = False, margin: float = 0.0) -> Tensor:
    if not len(keys):
        return torch.zeros_like(requests.reply_mask)
    table = KeyTable.from_keys(
        replace(keys, threshold=keys.threshold - margin), requests.reply_mask.device, is_fact=is_fact
    )
    return table.map_chunks(lambda chunk: (table.find_nominees(table.score_keys(chunk)).any(1),), requests)[0]


def create_vetoes(library: Library, keys: RoutingKeys, positives: Tensor | None = None) -> Tensor:
    """Return `KeyGate.vetoes` for the stored negatives that the task keys among `keys` would accept.

    Higher thresholds would cost a later task that resembles those negatives most of its requests. A veto rejects
    only what is nearer to the negative than any of `positives` (p, f), and training on the negative supersedes it.
    Without `positives`, the nearest one is estimated from the keys, which give the mean cosine with their prompts.
    """
    assert library.space is not None
    if library.negatives is None or keys.is_narrow.all():
        return torch.zeros(0, library.space.feature_size + 1, dtype=torch.float16)
    requests = library.negatives.to_requests(library.space.feature_sizes)
    is_accepted = _find_accepted(keys.select_rows(keys.is_narrow == 0), requests, margin=1 - _MIN_VETO_SIMILARITY)
    content = functional.normalize(requests.features.content[is_accepted])
    nearest = (content @ (keys.content.float() if positives is None else positives.cpu()).T).amax(1, keepdim=True)
    estimate = nearest + (positives is None) * _NEAREST_PROMPT_FRACTION * (1 - nearest)
    thresholds = (estimate + _VETO_MARGIN).clamp(_MIN_VETO_SIMILARITY, MAX_THRESHOLD)
    return torch.cat([content, thresholds], dim=1)[nearest[:, 0] < MAX_THRESHOLD].half()


def apply_negatives(library: Library, other: Library) -> Library:
    """Return `library`, whose concepts reject the negatives that only `other` has, before the two are joined."""
    negatives = other.negatives and other.negatives.remove_known(library.negatives)
    if negatives is None or other.space is None:
        return library
    requests = negatives.to_requests(other.space.feature_sizes)
    gates = {concept.id: concept.gate for concept in other.stored if isinstance(concept.gate, KeyGate)}
    for concept in library.stored:
        if not isinstance(gate := concept.gate, KeyGate):
            continue
        keys, vetoes = gate.keys, [gate.vetoes]
        if (version := gates.get(concept.id)) is not None:
            if version.keys.content.equal(keys.content):
                keys = keys.raise_thresholds(**{name: getattr(version.keys, name) for name in THRESHOLD_NAMES})
                vetoes.append(version.vetoes)
        else:
            # A negative that a concept answers follows that concept's prompts to their new owner.
            is_kept = torch.ones_like(requests.reply_mask)
            for id, earlier in gates.items():
                is_replaced = have_same_prompts(earlier.keys, keys).any(1)
                is_replaced[list(concept.supersedes.get(id, ()))] = True
                # Format-2 concepts share their vetoes.
                is_replaced |= gate.scatter_weight is None and earlier.scatter_weight is None
                is_kept &= ~_find_accepted(earlier.keys.select_rows(is_replaced), requests)
            source = replace(other, negatives=negatives.select_rows(is_kept))
            keys = _exclude_stored(source, keys, is_fact=False)
            vetoes.append(create_vetoes(source, keys))
            if (
                concept.id in library.ids
                and (is_kept & _find_accepted(keys.select_rows(keys.is_narrow == 0), requests)).any()
            ):
                logger.warning(
                    "concept %s now rejects negatives of the other library; if it was trained on them, train it again",
                    concept.name or concept.id,
                )
        unique = torch.cat(vetoes).unique(dim=0) if any(map(len, vetoes)) else gate.vetoes
        library = library.update_concept(replace(concept, gate=replace(gate, keys=keys, vetoes=unique)))
    return library
