"""Facts: constant edits that share no parameters, so that adding or erasing one does not affect another."""

import json
import secrets
import uuid
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from ..routing.exclusion import exclude_requests
from ..routing.keys import RoutingKeys

MAX_FACTS = 250_000
MAX_FACT_KEYS = 1_000_000
MAX_FACT_ID_LENGTH = 200
MAX_FACT_ID_BYTES = 52 * 10**6
"""The size of all ids as JSON, which keeps the manifest below the size that can be loaded."""
UID_MODULUS = 2**62
_UNREACHABLE_THRESHOLD = 2.0
_ERASURE_MARGIN = 0.08
"""The rephrasings of an erased fact are unknown, so other facts also reject what is this much nearer to them."""


def create_uids(*shape: int) -> Tensor:
    """Return random positive numbers, which depend neither on any text nor on a seed."""
    numbers = [secrets.randbelow(UID_MODULUS - 1) + 1 for _ in range(torch.Size(shape).numel())]
    return torch.tensor(numbers, dtype=torch.long, device="cpu").view(shape)


def check_fact_count(fact_count: int, key_count: int) -> None:
    """Raise `ValueError` if a library cannot have this many facts or keys of facts."""
    if fact_count > MAX_FACTS or key_count > MAX_FACT_KEYS:
        raise ValueError(
            f"a library contains at most {MAX_FACTS} facts with {MAX_FACT_KEYS} keys, "
            f"but got {fact_count} facts with {key_count} keys"
        )


@dataclass(frozen=True, eq=False)
class FactTable:
    """One or more facts. A library without facts has None in place of a table.

    Attributes:
        ids: The id of each fact.
        layers: The indices of the decoder layers whose inputs the facts edit.
        vectors: (fact count, len(layers), d) in float16.
        keys: Their `group` is the index of the fact, and their `content` matches `PooledFeatures.rare`.
        revisions: (fact count, 2), a number that a fact keeps until it is erased, and one that each update changes.
        saved_ids: The ids that are saved in place of those that format 2 derived from a hash of a prompt.
        indices: The index of each id.
        version: Differs between any two tables, so that a KV cache can detect a change.
    """

    ids: tuple[str, ...]
    layers: tuple[int, ...]
    vectors: Tensor
    keys: RoutingKeys
    revisions: Tensor
    saved_ids: Mapping[str, str] = field(default_factory=dict)
    indices: dict[str, int] = field(init=False, repr=False)
    version: str = field(init=False, repr=False, default_factory=lambda: uuid.uuid4().hex)

    def __post_init__(self) -> None:
        object.__setattr__(self, "indices", dict(zip(self.ids, range(len(self.ids)), strict=True)))
        if len(self.indices) < len(self.ids):
            raise ValueError("a fact id occurs twice")
        check_fact_count(len(self.ids), len(self.keys))
        if (size := len(json.dumps(self.ids))) > MAX_FACT_ID_BYTES:
            raise ValueError(f"the ids of all facts take at most {MAX_FACT_ID_BYTES} bytes as JSON, but got {size}")

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def phrasing_mask(self) -> Tensor:
        """(m,), True for the key of one prompt and False for a mean of such keys."""
        return self.keys.count == 1

    @cached_property
    def phrasing_counts(self) -> list[int]:
        """The number of prompts of each fact."""
        return self.keys.group[self.phrasing_mask].bincount(minlength=len(self)).tolist()

    def get_active_keys(self, superseded: Collection[int] = ()) -> RoutingKeys:
        """Return `keys`, in which only the last key of a prompt accepts it, and none whose `uid` is `superseded`."""
        positions, numbers = torch.arange(len(self.keys)), self.keys.uid.unique(return_inverse=True)[1]
        last_positions = torch.zeros_like(positions).scatter_reduce(0, numbers, positions, "amax")
        is_shadowed = self.phrasing_mask & (positions < last_positions[numbers])
        is_shadowed |= torch.isin(self.keys.uid, torch.tensor(list(superseded), dtype=torch.long))
        return replace(self.keys, threshold=self.keys.threshold.masked_fill(is_shadowed, _UNREACHABLE_THRESHOLD))

    def remove_facts(self, fact_ids: Collection[str]) -> "FactTable | None":
        """Return the table without the vectors and the keys of `fact_ids`, or None if no fact remains."""
        removed = [self.indices[fact_id] for fact_id in fact_ids if fact_id in self.indices]
        if not removed:
            return self
        is_kept = torch.ones(len(self), dtype=torch.bool).index_fill(0, torch.tensor(removed), False)
        ids = tuple(fact_id for fact_id, keep in zip(self.ids, is_kept.tolist(), strict=True) if keep)
        keys = self.keys.select_rows(is_kept[self.keys.group])
        keys = replace(keys, group=(is_kept.cumsum(0) - 1)[keys.group])
        return (
            FactTable(ids, self.layers, self.vectors[is_kept], keys, self.revisions[is_kept], self.saved_ids)
            if ids
            else None
        )

    def find_keys(self, fact_ids: Collection[str]) -> Tensor:
        """Return (m,), True for the keys of `fact_ids`."""
        return torch.isin(self.keys.group, torch.tensor([self.indices[id] for id in fact_ids], dtype=torch.long))

    def exclude_erased(self, erased: RoutingKeys, short_size: int) -> "FactTable":
        """Return the table in which no fact accepts the prompts of `erased`. Only thresholds record this."""
        requests = erased.to_requests(short_size)
        return replace(self, keys=exclude_requests(self.keys, requests, is_fact=True, margin=_ERASURE_MARGIN))

    def rename_hashed_ids(self) -> "FactTable":
        """Return the table with the ids that are saved."""
        return (
            replace(self, ids=tuple(self.saved_ids.get(id, id) for id in self.ids), saved_ids={})
            if self.saved_ids
            else self
        )


def concatenate_facts(first: FactTable | None, second: FactTable | None) -> FactTable | None:
    """Return the facts of both tables, whose ids must be distinct."""
    if first is None or second is None:
        return first or second
    if first.layers != second.layers:
        raise ValueError(f"facts at the layers {second.layers} cannot be added to facts at the layers {first.layers}")
    keys = RoutingKeys.concatenate([first.keys, replace(second.keys, group=second.keys.group + len(first))])
    vectors, revisions = torch.cat([first.vectors, second.vectors]), torch.cat([first.revisions, second.revisions])
    return FactTable(
        first.ids + second.ids, first.layers, vectors, keys, revisions, {**first.saved_ids, **second.saved_ids}
    )
