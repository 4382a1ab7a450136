"""A linear discriminant on sentence embeddings. It has one mean for each completion, and learns tasks in turn."""

from collections.abc import Sequence
from itertools import batched

import torch
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

ENCODER, MAX_TOKENS, BATCH_SIZE = "sentence-transformers/all-MiniLM-L6-v2", 256, 32
SHRINKAGES = (0.1, 0.5, 0.9)


@torch.no_grad()
def embed_prompts(prompts: Sequence[str]) -> Tensor:
    """Return the unit vectors (p, e) of whole prompts, with their templates."""
    tokenizer, encoder = AutoTokenizer.from_pretrained(ENCODER), AutoModel.from_pretrained(ENCODER).eval()
    embeddings = torch.empty(len(prompts), encoder.config.hidden_size)
    for indices in batched(sorted(range(len(prompts)), key=lambda index: len(prompts[index])), BATCH_SIZE):
        texts = [prompts[index] for index in indices]
        inputs = tokenizer(texts, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt")
        embeddings[list(indices)] = (encoder(**inputs)[0] * inputs["attention_mask"][..., None]).sum(1)
    return torch.nn.functional.normalize(embeddings)


class EmbeddingClassifier:
    """Keeps the sums of each class and one matrix of second moments, so it needs no earlier row."""

    def __init__(self, size: int, shrinkage: float) -> None:
        self.shrinkage = shrinkage
        self._moments = torch.zeros(size, size, dtype=torch.float64)
        self._classes: dict[str, tuple[int, Tensor]] = {}

    @property
    def byte_count(self) -> int:
        """The size of the statistics in float32, without the encoder."""
        return 4 * len(self._moments) * (len(self._moments) + len(self._classes))

    def add_rows(self, embeddings: Tensor, completions: Sequence[str]) -> None:
        embeddings = embeddings.double()
        self._moments += embeddings.T @ embeddings
        for embedding, completion in zip(embeddings, completions, strict=True):
            count, total = self._classes.get(completion, (0, torch.zeros_like(embedding)))
            self._classes[completion] = count + 1, total + embedding

    def measure_accuracy(self, embeddings: Tensor, completions: Sequence[str]) -> float:
        """Return the percentage of rows that are nearest to their completion's mean, among those of all tasks."""
        means = torch.stack([total / count for count, total in self._classes.values()])
        scatter = self._moments - means.T @ torch.stack([total for _, total in self._classes.values()])
        isotropic = torch.eye(len(scatter), dtype=scatter.dtype) * scatter.diagonal().mean()
        weights = torch.linalg.solve(scatter.lerp(isotropic, self.shrinkage), means.T)
        predictions = (embeddings.double() @ weights - (means.T * weights).sum(0) / 2).argmax(1).tolist()
        labels = list(self._classes)
        matches = [labels[index] == expected for index, expected in zip(predictions, completions, strict=True)]
        return round(100 * sum(matches) / len(matches), 2)


def select_shrinkage(embeddings: Tensor, completions: Sequence[str]) -> float:
    """Return the entry of `SHRINKAGES` that is best on the last quarter of the rows, after fitting the others."""
    count = len(completions) * 3 // 4

    def score_shrinkage(shrinkage: float) -> float:
        classifier = EmbeddingClassifier(embeddings.shape[1], shrinkage)
        classifier.add_rows(embeddings[:count], completions[:count])
        return classifier.measure_accuracy(embeddings[count:], completions[count:])

    return max(SHRINKAGES, key=score_shrinkage)
