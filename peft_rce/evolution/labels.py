"""The classifier of a candidate whose completions are labels."""

from collections import Counter
from collections.abc import Sequence
from itertools import compress

import torch
from torch import Tensor
from torch.nn import functional

from ..concepts.concept import Concept, KeyGate
from ..routing.classifier import NEUTRAL_LOG_PROB, LabelClassifier, fit_classifier
from ..routing.space import KeySpace
from .evidence import Width, choose_width
from .samples import Role, SampleBuffer


def select_repeated_labels(buffer: SampleBuffer) -> dict[int, Tensor]:
    """Return the `head_rows` that may be saved: those of a classification task's labels that several prompts have."""
    positives = buffer.find_indices(Role.POSITIVE)
    if choose_width(buffer, positives) != Width.LABELS:
        return {}
    counts = Counter(buffer.records[index].group for index in positives)
    return {group: buffer.head_rows[group] for group in counts if counts[group] > 1 and group in buffer.head_rows}


def create_classifier(
    buffer: SampleBuffer, space: KeySpace, parents: Sequence[Concept]
) -> tuple[LabelClassifier | None, list[int]]:
    """Return the classifier of `buffer`, and the positive samples whose label it lacks or makes less likely.

    The classifier is that of a parent if it predicts the labels better than a new one does on held-out samples.
    """
    records, head_rows = buffer.records, select_repeated_labels(buffer)
    positives = buffer.find_indices(Role.POSITIVE)
    if len(head_rows) < 2 or not all(records[index].has_closing for index in positives):
        return None, []
    classes = {group: number for number, group in enumerate(head_rows)}
    by_source = {records[i].source: classes[records[i].group] for i in positives if records[i].group in classes}
    own = [i for i in positives + buffer.find_indices(Role.AUGMENTED) if records[i].source in by_source]
    features = space.unpack_features(buffer.features[own]).mean.cpu()
    labels = own_labels = torch.tensor([by_source[records[index].source] for index in own])
    rows = torch.stack([rows.cpu() for rows in head_rows.values()])
    classifier, loss = fit_classifier(features, labels, torch.tensor([records[i].fold for i in own]), rows)
    for gate in (parent.gate for parent in parents):
        if isinstance(gate, KeyGate) and gate.classifier and (found := gate.classifier.find_labels(rows)).min() >= 0:
            inherited_loss = functional.cross_entropy(gate.classifier.compute_scores(features), found[own_labels])
            if inherited_loss < loss:
                classifier, loss, labels = gate.classifier, inherited_loss.item(), found[own_labels]
    log_probs = classifier.compute_scores(features).log_softmax(1)
    is_supported = log_probs.gather(1, labels[:, None])[:, 0] >= (log_probs.amax(1) - 1).clamp(max=NEUTRAL_LOG_PROB)
    supported = set(compress(own, is_supported.tolist()))
    return classifier, [index for index in positives if index not in supported]
