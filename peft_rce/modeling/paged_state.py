"""The router's state under continuous batching, stored by request and by shareable block of the paged KV cache."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import Tensor

from ..concepts.library import Library
from ..evolution.runner import ForwardFactory
from ..routing.tokens import find_first_turn
from .held_routes import HeldRoute
from .upstream import BatchProcessor

_TOKEN_ID_BITS = 23
_SALT_LENGTH = 4
"""The smallest page size that transformers accepts."""


class LibrarySnapshot(NamedTuple):
    """The libraries that apply to a request, as they were when it was submitted.

    Attributes:
        version: Equal for two snapshots that compute the same.
        factories: One for each library. There is none for the base model.
        prompt_editors: The libraries in which a concept edits its prompt.
    """

    version: str = ""
    factories: tuple[ForwardFactory, ...] = ()
    prompt_editors: tuple[Library, ...] = ()


@dataclass
class RequestRouting:
    """The routing of one request. A state has one tensor (c,) for each library, or None if the library has no state.

    Attributes:
        snapshot: The libraries.
        state: The state after the tokens in the KV cache, or None before the first token.
        block_states: The state after each complete block, if blocks are shared.
        targets: For each generated token, the scalar entry of `Router.targets` that the first library applied, or -1.
        scores: The similarity and the confirmation (2,) of the key that accepts at the end of the prompt, as in
            `KeyMatch`, if the first library has keys.
        held: The route that applies in place of `snapshot`. `state` stays at its start.
        prompt_length: That of the original prompt. A request that is preempted resumes with a longer one.
        prompt_targets: For each library, the targets (prompt length,) if the prompt was routed ahead of its passes.
        shared_length: The number of tokens whose blocks may be shared, or None for all.
    """

    snapshot: LibrarySnapshot
    state: list[Tensor | None] | None = None
    block_states: list[list[Tensor | None]] = field(default_factory=list)
    targets: list[Tensor | int] = field(default_factory=list)
    scores: Tensor | None = None
    held: HeldRoute | None = None
    prompt_length: int | None = None
    prompt_targets: list[Tensor | None] | None = None
    shared_length: int | None = None

    @classmethod
    def from_pinned_concept(cls, library: Library, index: int, version: str, prompt_length: int) -> "RequestRouting":
        """Return the routing that applies concept `index` to the reply. Prompts are shared only within `version`."""
        held = HeldRoute(library, index, prompt_length - 1, is_pinned=True)
        editors = (library,) if library.concepts[index].edits_prompt else ()
        return cls(LibrarySnapshot(f"pinned {version}", (), editors), held=held, shared_length=held.start)

    def set_prompt(self, prompt_ids: list[int]) -> None:
        """Record the prompt. No block is shared from its first turn on, if the rest of a turn can change it."""
        self.prompt_length = len(prompt_ids)
        for library in self.snapshot.prompt_editors:
            assert library.space is not None
            _, count = find_first_turn(prompt_ids, library.space.formats)
            self.shared_length = count if self.shared_length is None else min(count, self.shared_length)

    def reset_state(self) -> None:
        """Forget the tokens so far, as a request that was preempted does."""
        self.state, self.block_states = None, []
        if self.held is None or not self.held.is_pinned:
            self.held = None


class ScheduledSequence(NamedTuple):
    """The tokens of one request in a flat batch.

    Attributes:
        routing: The request's routing.
        offset: The index of its first token in the batch.
        position: The position of that token in the request.
        length: The number of its tokens in the batch.
        is_generating: Whether its last token predicts a generated token.
        prompt_ids: The request's prompt.
        generated_ids: The tokens after `prompt_ids`. In a decode step the last one is in the batch.
    """

    routing: RequestRouting
    offset: int
    position: int
    length: int
    is_generating: bool
    prompt_ids: list[int]
    generated_ids: Sequence[int] = ()

    @property
    def is_decoded(self) -> bool:
        return self.length == 1 and self.position >= len(self.prompt_ids)


class PagedStateStore:
    """Tracks the requests of `processor` on the host, so that no index is read from the device.

    Attributes:
        is_sampling: Whether the manager's settings can select another token than the most likely.
    """

    def __init__(self, processor: BatchProcessor, submitted: dict[str, RequestRouting], is_sampling: bool) -> None:
        """`submitted` has, by id, the requests that have not reached the scheduler."""
        self.processor, self._submitted, self.is_sampling = processor, submitted, is_sampling
        self._requests: dict[str, RequestRouting] = {}
        self._block_states: dict[int, list[Tensor | None]] = {}
        processor.register_request_hooks(self._add_request, self._fork_request)
        processor.wrap_prefix_sharing(self._match_prefix, self._share_blocks)

    def get_sequences(self) -> list[ScheduledSequence]:
        """Return the sequences of the current batch. Those with which transformers sizes the cache have no library."""
        self._requests = {id: routing for id, routing in self._requests.items() if self.processor.has_request(id)}
        sequences, offset = [], 0
        for request_id, position, length, is_generating, prompt_ids, generated_ids in self.processor.list_scheduled():
            routing = self._requests.get(request_id) or RequestRouting(LibrarySnapshot())
            if position == 0:
                routing.reset_state()
            if length:
                sequences.append(
                    ScheduledSequence(routing, offset, position, length, is_generating, prompt_ids, generated_ids)
                )
            offset += length
        return sequences

    def _add_request(self, request_id: str, prompt_ids: list[int]) -> None:
        if (routing := self._submitted.pop(request_id, None)) is not None:
            self._requests[request_id] = routing
            routing.set_prompt(prompt_ids)

    def _fork_request(self, source_id: str, request_ids: list[str]) -> None:
        routing = self._requests[source_id]
        for request_id in request_ids:
            self._requests[request_id] = replace(routing, block_states=routing.block_states[:], targets=[])

    def _match_prefix(self, match_prefix: Callable[..., int], request_id: str, token_ids: list[int]) -> int:
        routing = self._requests[request_id]
        routing.reset_state()
        # A match never includes the last token.
        token_ids = token_ids if routing.shared_length is None else token_ids[: routing.shared_length + 1]
        if length := match_prefix(request_id, _salt_tokens(token_ids, routing.snapshot.version)):
            routing.block_states = [self._block_states[block] for block in self.processor.get_blocks(request_id)]
            routing.state = routing.block_states[-1]
        return length

    def _share_blocks(self, share: Callable[..., None], request_id: str, token_ids: list[int], count: int) -> None:
        routing = self._requests[request_id]
        share(request_id, _salt_tokens(token_ids[: routing.shared_length], routing.snapshot.version), count)
        self._block_states.update(zip(self.processor.get_blocks(request_id), routing.block_states, strict=False))


def _salt_tokens(token_ids: list[int], version: str) -> list[int]:
    """Return ids whose unused high bits depend on `version`, so that different libraries never share a block."""
    salt = hashlib.sha256(version.encode()).digest()[:_SALT_LENGTH]
    return [id | byte << _TOKEN_ID_BITS for id, byte in zip(token_ids, salt, strict=False)] + token_ids[_SALT_LENGTH:]
