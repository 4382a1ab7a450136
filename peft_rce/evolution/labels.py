"""The classifier of a candidate whose completions are labels."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ..concepts.library import Concept, KeyGate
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


def create_classifier(buffer: SampleBuffer, space: KeySpace, parents: Sequence[Concept]) -> LabelClassifier | None:
    """Return the classifier of the samples in `buffer`, or that of a parent if it predicts their labels better."""
    records, head_rows = buffer.records, select_repeated_labels(buffer)
    positives = buffer.find_indices(Role.POSITIVE)
    if len(head_rows) < 2 or not all(records[index].has_closing for index in positives):
        return None
    classes = {group: number for number, group in enumerate(head_rows)}
    by_source = {records[i].source: classes[records[i].group] for i in positives if records[i].group in classes}
    own = [i for i in positives + buffer.find_indices(Role.AUGMENTED) if records[i].source in by_source]
    features = space.unpack_features(buffer.features[own]).mean.cpu()
    labels = torch.tensor([by_source[records[index].source] for index in own])
    rows = torch.stack([rows.cpu() for rows in head_rows.values()])
    classifier, loss = fit_classifier(features, labels, torch.tensor([records[i].fold for i in own]), rows)
    for gate in (parent.gate for parent in parents):
        if isinstance(gate, KeyGate) and gate.classifier and (found := gate.classifier.find_labels(rows)).min() >= 0:
            inherited_loss = functional.cross_entropy(gate.classifier.compute_scores(features), found[labels]).item()
            classifier, loss = (gate.classifier, inherited_loss) if inherited_loss < loss else (classifier, loss)
    return classifier


def find_opposed_samples(classifier: LabelClassifier | None, buffer: SampleBuffer, space: KeySpace) -> set[int]:
    """Return the positive samples whose label `classifier` lacks or makes less likely."""
    if classifier is None:
        return set()
    head_rows, positives = select_repeated_labels(buffer), buffer.find_indices(Role.POSITIVE)
    found = classifier.find_labels(torch.stack([rows.cpu() for rows in head_rows.values()]))
    classes = dict(zip(head_rows, found.tolist(), strict=True))
    log_probs = classifier.compute_scores(space.unpack_features(buffer.features[positives]).mean.cpu()).log_softmax(1)
    labels = (classes.get(buffer.records[index].group, -1) for index in positives)
    triples = zip(positives, labels, log_probs.tolist(), strict=True)
    return {index for index, label, row in triples if label < 0 or row[label] < min(NEUTRAL_LOG_PROB, max(row) - 1)}
