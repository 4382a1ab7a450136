"""Giving a candidate its keys: what they accept, what they supersede, and the check that its prompts reach it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..concepts.concept import Concept, KeyGate
from ..concepts.device import MAX_SCATTER_WEIGHT, get_router, list_format_2_scatters
from ..concepts.format_1 import fit_margins
from ..concepts.library import Library
from ..routing.keys import RoutingKeys
from ..routing.moments import POOLED_SCATTER_RANK, pool_scatters
from .clustering import MIN_GROUP_SIZE, Cluster, Clusterer, group_indices
from .config import EvolutionConfig
from .evidence import Width, choose_width
from .key_fitting import KeyFitter, find_positives
from .labels import create_classifier
from .negative_prompts import NegativePrompts, create_vetoes, exclude_negatives
from .runner import Runner
from .state import CandidateState
from .supersession import find_superseded_keys

MAX_SMALL_RUN = 31
"""A run of more examples saves no key of a single prompt."""
_MIN_COMPARED_EXAMPLES, _WORSE_MARGIN = 8, 0.05
_REPAIR_ROUNDS = 2


@dataclass(frozen=True)
class KeyAssigner:
    """Attaches keys to the candidate of `state`. The model is needed only for the sentence encoder."""

    runner: Runner
    state: CandidateState
    config: EvolutionConfig
    negatives: NegativePrompts | None

    def attach_keys(self, library: Library, child: Concept) -> tuple[Library, Concept, int]:
        """Return `library` with any new negatives, `child` with its keys, and how many of its prompts go elsewhere."""
        state, buffer, space = self.state, self.state.buffer, library.space
        assert buffer is not None and space is not None
        # The examples on which an earlier concept does better stay with that concept.
        gains = state.gains_by_concept.items()
        better = {
            id for id, gain in gains if gain.count >= _MIN_COMPARED_EXAMPLES and gain.upper_bound < -_WORSE_MARGIN
        }
        positives = find_positives(buffer, space, better)
        width, embeddings = choose_width(buffer, positives), None
        if width == Width.MEMORIZED and (space := self.runner.add_encoder(space, self.config.encoder)).encoder:
            library = library if space is library.space else replace(library, space=space)
            embeddings = self._embed_samples(library, list(range(len(buffer.records))))
        fitter = KeyFitter(buffer, positives, space, width)
        clusterer = Clusterer(buffer, space, allows_singles=state.example_count <= MAX_SMALL_RUN)
        clusters = clusterer.find_clusters(positives, self.config.max_keys)

        # New labels can cut across the old ones, so each old key is also compared with the prompts that it attracts.
        old_keys = dict(zip(positives, self._match_samples(library, fitter)[0], strict=True))
        attracted = group_indices(positives, lambda index: (old_keys[index], buffer.records[index].trigger))
        subsets = [Cluster(m, 0) for m in attracted if old_keys[m[0]] >= 0 and len(m) >= MIN_GROUP_SIZE]
        prompts = fitter.get_requests().select_rows(positives).to("cpu")
        superseded = find_superseded_keys(library, fitter.create_means(clusters + subsets), prompts)

        keys = fitter.create_keys(clusters, None if embeddings is None else embeddings[:, 0])
        keys, library = exclude_negatives(self.runner, library, keys, self.negatives, is_fact=False, run=state.run)
        scatter = _pool_scatter(library, fitter.compute_scatter(clusters), child.rows, is_task=width != Width.MEMORIZED)
        parents = [concept for concept in library.concepts if concept.id in {*state.parents, *buffer.owners}]
        has_labels = self.config.label_classifier and state.is_supervised
        classifier, opposed = create_classifier(buffer, space, parents) if has_labels else (None, [])
        gate = KeyGate(keys, *scatter, create_vetoes(library, keys, prompts.features.content), classifier=classifier)
        child = replace(child, gate=gate, supersedes={id: tuple(sorted(indices)) for id, indices in superseded.items()})

        # A training prompt that would go to a fact, to another concept or to none gets an anchor, as the budget allows.
        # So does one that the classifier opposes, because the classifier does not apply at an anchor.
        opposed = sorted(set(opposed).intersection(positives))
        for remaining_rounds in range(_REPAIR_ROUNDS, -1, -1):
            grown = library.add_concepts([child])
            targets = self._match_samples(grown, fitter)[1]
            outliers = [index for index, target in zip(positives, targets, strict=True) if target != len(grown) - 1]
            repaired, opposed = list(dict.fromkeys(outliers + opposed)), []
            budget = (self.config.max_keys - len(gate.keys)) * bool(remaining_rounds and repaired)
            if not budget or not (anchors := clusterer.find_anchors(repaired, clusters, positives)[:budget]):
                break
            added, _ = exclude_negatives(self.runner, library, fitter.create_anchors(anchors), None, is_fact=False)
            child = replace(child, gate=(gate := replace(gate, keys=RoutingKeys.concatenate([gate.keys, added]))))

        def get_contents(owner: str) -> Tensor:
            indices = [index for index in positives if buffer.owners[index] == owner]
            return fitter.space.unpack_features(buffer.features[indices]).content.cpu()

        return library, fit_margins(grown, child, get_contents, len(positives)), len(outliers)

    def _embed_samples(self, library: Library, indices: list[int]) -> Tensor | None:
        """Return (len(indices), v, e), which is zero for a sample whose prompt is not known, or None if none is."""
        buffer = self.state.buffer
        assert buffer is not None and library.space is not None
        sources = [buffer.records[index].source for index in indices]
        if missing := [s for s in dict.fromkeys(sources) if s in buffer.prompts and s not in buffer.embeddings]:
            found = self.runner.encode_prompts(library.space, [buffer.prompts[source] for source in missing])
            buffer.embeddings.update(zip(missing, found.half(), strict=True))
        if not buffer.embeddings:
            return None
        unknown = torch.zeros_like(next(iter(buffer.embeddings.values())))
        return torch.stack([buffer.embeddings.get(source, unknown) for source in sources]).float()

    def _match_samples(self, library: Library, fitter: KeyFitter) -> tuple[list[int], list[int]]:
        """Return the key and the entry of `Router.targets` that `library` selects for each positive sample, or -1."""
        requests, device = fitter.get_requests().select_rows(fitter.positives), fitter.buffer.features.device
        if (router := get_router(library, device)) is None:
            return [-1] * len(fitter.positives), [-1] * len(fitter.positives)

        def embed_nominated(is_nominated: Tensor, _: Tensor) -> tuple[Tensor, Tensor] | None:
            rows = is_nominated.nonzero()[:, 0]
            found = (
                self._embed_samples(library, [fitter.positives[row] for row in rows.tolist()]) if len(rows) else None
            )
            return None if found is None else (rows, found.to(device))

        index = router.match_requests(requests, None, embed_nominated, self.config.strictness).key_index
        return index.tolist(), torch.where(index < 0, -1, router.targets[index]).tolist()


def _pool_scatter(library: Library, own: Tensor, row_count: int, *, is_task: bool) -> tuple[Tensor, float]:
    """Return the scatter of a new concept and of those before it, and its weight. Narrow keys need none."""
    if not is_task:
        return own, 0.0
    gates = [concept.gate for concept in library.concepts if isinstance(concept.gate, KeyGate)]
    earlier = [(gate.scatter_weight, gate.scatter) for gate in gates if gate.scatter_weight]
    parts = [*(earlier[-1:] or list_format_2_scatters(library)), (float(min(row_count, MAX_SCATTER_WEIGHT)), own)]
    return pool_scatters(parts, POOLED_SCATTER_RANK).half(), sum((w for w, scatter in parts if len(scatter)), 0.0)
