"""The decode steps of a reply whose route is known, which pool nothing and match no keys."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..routing.classifier import MAX_LABEL_LENGTH, advance_features
from ..routing.holding import HOLD_STATE_SIZE, select_held_route
from ..routing.tokens import TokenBatch
from ..utils.transfer import read_tensors
from .device import get_classifiers, get_pooler, get_router
from .forward import LibraryForward
from .library import Library
from .token_groups import Routing, TokenGroup


def can_hold_route(forward: LibraryForward) -> bool:
    """Return whether the route at the end of `forward` is final. View gates and the keys of text read every token."""
    if forward.view_gate is not None or forward.candidate is not None or forward.targets is None:
        return False
    router = get_router(forward.library, forward.targets.device)
    return router is not None and router.is_text is None


def read_routes(states: Tensor) -> list[list[int]]:
    """Return the target and the remaining hold after each of the router's `states` (b, c), in one transfer."""
    return read_tensors(torch.stack(select_held_route(states[:, -HOLD_STATE_SIZE:]), dim=1))[0].tolist()


def compute_label_deltas(library: Library, targets: Tensor, label_state: Tensor) -> Tensor:
    """Return the classifiers' changes (b, MAX_LABEL_LENGTH, d) for the tokens from that of `label_state` (b, c) on."""
    table, offsets = get_classifiers(library, targets.device), torch.arange(MAX_LABEL_LENGTH, device=targets.device)
    assert table is not None
    states = advance_features(label_state[:, None].expand(-1, MAX_LABEL_LENGTH, -1), offsets[:, None])
    with torch.autocast(targets.device.type, enabled=False):
        return table.compute_delta(targets[:, None].expand(-1, MAX_LABEL_LENGTH), states)


@dataclass
class ReplyForward(LibraryForward):
    """The edits at the end of a batch of prompts, gathered once. `prepare_step` precedes each pass."""

    holds: Tensor = field(kw_only=True)
    history: Tensor = field(kw_only=True)
    _step: int = 0
    _label_deltas: Tensor | None = None
    _is_active: Tensor | None = None
    _held: tuple[list[TokenGroup], Routing | None] | None = None

    @property
    def first_layer(self) -> int:
        """The lowest layer that is edited."""
        facts = self.library.facts
        return min((*self.library.layout.target_layers, *(() if facts is None else facts.layers)))

    @classmethod
    def from_prefill(cls, prefill: LibraryForward) -> "ReplyForward | None":
        """Return the continuation of a pass that `can_hold_route`, or None if nothing applies to any row."""
        library, state, pooled = prefill.library, prefill.get_state(slice(-1, None)), prefill.pooled
        assert state is not None and pooled is not None
        host_targets = [target for target, hold in read_routes(state[:, 0]) if hold > 1]
        if not host_targets:
            return None
        targets, holds = select_held_route(state[..., -HOLD_STATE_SIZE:])
        reply = cls(
            library,
            TokenBatch(targets >= 0, targets < -1, targets),
            concept_scaling=prefill.concept_scaling,
            row_scaling=prefill.row_scaling,
            targets=targets,
            holds=holds,
            history=pooled.state[-1][:, -1],
        )
        reply._prepare_library(targets.device)
        has_concept, has_fact = min(host_targets) < len(library), max(host_targets) >= len(library)
        reply._held = reply._groups if has_concept else [], reply._fact_routing if has_fact else None
        if has_concept and reply.routing is not None and prefill.label_state is not None:
            deltas = compute_label_deltas(library, targets[:, 0], prefill.label_state[:, -1])
            reply._label_deltas = deltas * reply.routing.weights
        return reply

    def prepare_step(self, input_ids: Tensor) -> "ReplyForward":
        """Prepare the pass of `input_ids` (b, 1). A route ends with its hold, or at a delimiter."""
        assert self._held is not None
        input_ids, (groups, facts), self._step = input_ids.to(self.holds.device), self._held, self._step + 1
        matcher = get_pooler(self.library, input_ids.device).matcher
        turns, history = matcher.find_turns(self.batch._replace(input_ids=input_ids), self.history)
        self.history, self.holds = history[:, 0], (self.holds - 1).masked_fill(turns.release, 0)
        self._is_active = is_active = (self.holds > 0)[..., None]
        self._groups = [
            group._replace(weights=group.weights * is_active.view(*group.weights.shape[:2], 1)) for group in groups
        ]
        self._fact_routing = facts and facts._replace(weights=facts.weights * is_active[..., 0])
        return self

    def edit_layer_input(self, layer: int, hidden_states: Tensor) -> Tensor:
        return self._apply_edits(layer, hidden_states)

    def edit_output(self, hidden_states: Tensor) -> Tensor:
        if self._label_deltas is None or self._is_active is None or self._step >= MAX_LABEL_LENGTH:
            return hidden_states
        return hidden_states + (self._label_deltas[:, self._step, None] * self._is_active).to(hidden_states)
