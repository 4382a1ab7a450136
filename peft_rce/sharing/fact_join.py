"""The three-way merge of the facts of two libraries, in which a correction or an erasure on either side holds."""

import logging
from dataclasses import replace

import torch

from ..concepts.facts import FactTable, concatenate_facts
from ..concepts.library import FACTS, Library
from ..routing.exclusion import exclude_requests
from ..routing.keys import NO_THRESHOLD, THRESHOLD_NAMES, RoutingKeys, find_identical_keys
from ..routing.space import KeySpace

logger = logging.getLogger(__name__)


def join_facts(library: Library, incoming: Library, origin: str) -> Library:
    """Return `library`, which has the joined key space, with the facts of both. In a conflict `incoming` wins."""
    retired = library.retired_revisions | incoming.retired_revisions
    tables = [table and table.rename_hashed_ids() for table in (library.facts, incoming.facts)]
    if not any(tables):
        return replace(library, retired_revisions=retired)
    space = library.space
    assert space is not None
    if tables[0] is not None and tables[1] is not None:
        tables = [_take_stricter_thresholds(tables[0], tables[1]), _take_stricter_thresholds(tables[1], tables[0])]
    erased_keys = []
    for index, (table, other) in enumerate(zip(tuple(tables), (incoming, library), strict=True)):
        if table is None:
            continue
        erased, outdated = (
            [id for id, n in zip(table.ids, column.tolist(), strict=True) if n in retired]
            for column in table.revisions.T
        )
        _report_facts("%d facts stay erased, such as %r", erased)
        erased_keys.append(table.keys.select_rows(table.find_keys(erased)))
        kept = table.remove_facts(erased + outdated)
        tables[index] = kept and _exclude_negatives(kept, other, space)
    own, new = tables
    if own is not None and new is not None:
        shared = {
            id: (own.revisions[own.indices[id]], new.revisions[new.indices[id]]) for id in new.ids if id in own.indices
        }
        replaced = [id for id, (first, second) in shared.items() if first[1] != second[1]]
        _report_facts(f"{origin.replace('%', '%%')} replaces %d facts that have the same id, such as %r", replaced)
        own, new = own.remove_facts(replaced), new.remove_facts(shared.keys() - set(replaced))
    if own is not None and new is not None:
        new = _share_prompts(own, new)
    facts = concatenate_facts(own, new)
    if facts is not None:
        facts = facts.exclude_erased(RoutingKeys.concatenate(erased_keys), space.short_size)
    return _reactivate_keys(replace(library, facts=facts, retired_revisions=retired), incoming)


def _report_facts(message: str, ids: list[str]) -> None:
    if ids:
        logger.warning(message, len(ids), ids[0])


def _take_stricter_thresholds(table: FactTable, other: FactTable) -> FactTable:
    """Only thresholds record an erasure or a negative, so a key takes them from its version in `other`."""

    def identify_keys(facts: FactTable) -> list[tuple[int, ...]]:
        keys = facts.keys
        columns = facts.revisions[keys.group, 0], keys.uid, keys.trigger, keys.whole.any(1), keys.is_confirmed
        return list(zip(*(column.tolist() for column in columns), strict=True))

    positions = {identity: index for index, identity in enumerate(identify_keys(other))}
    indices = torch.tensor([positions.get(identity, -1) for identity in identify_keys(table)])
    minimums = {name: getattr(other.keys, name)[indices].where(indices >= 0, NO_THRESHOLD) for name in THRESHOLD_NAMES}
    return replace(table, keys=table.keys.raise_thresholds(**minimums))


def _exclude_negatives(table: FactTable, other: Library, space: KeySpace) -> FactTable:
    """The negatives of `other` keep the answers that its own facts give, so only the remaining facts reject them."""
    if other.negatives is None:
        return table
    excluded = exclude_requests(table.keys, other.negatives.to_requests(space.feature_sizes), is_fact=True)
    is_new = torch.ones(len(table), dtype=torch.bool)
    if other.facts is not None:
        is_new = ~torch.isin(table.revisions[:, 1], other.facts.revisions[:, 1])
    return replace(table, keys=table.keys.replace_where(is_new[table.keys.group], excluded))


def _reactivate_keys(library: Library, incoming: Library) -> Library:
    """A concept that both have does not supersede a fact that `incoming` has taught again."""
    superseded = {concept.id: concept.supersedes.get(FACTS, ()) for concept in incoming.stored}
    for own in [own for own in library.stored if own.id in superseded and FACTS in own.supersedes]:
        uids = tuple(uid for uid in own.supersedes[FACTS] if uid in superseded[own.id])
        supersedes = {id: keys for id, keys in {**own.supersedes, FACTS: uids}.items() if keys or id != FACTS}
        library = library.update_concept(replace(own, supersedes=supersedes))
    return library


def _share_prompts(own: FactTable, new: FactTable) -> FactTable:
    """Return `new`, in which a prompt that `own` has too gets the same `uid`, so that the later fact answers it."""
    uids, conflicts = new.keys.uid.clone(), {}
    for index, stored in find_identical_keys(new.keys, own.keys):
        uids[index] = own.keys.uid[stored]
        conflicts[new.ids[int(new.keys.group[index])]] = own.ids[int(own.keys.group[stored])]
    if conflicts:
        example = next(iter(conflicts.items()))
        logger.warning("%d facts take over prompts of other facts, such as %r from %r", len(conflicts), *example)
    return replace(new, keys=replace(new.keys, uid=torch.where(new.phrasing_mask, uids, 0)))
