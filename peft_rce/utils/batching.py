"""Batches of sequences with similar lengths, which need little padding."""

from collections.abc import Sequence


def batch_by_length(
    lengths: Sequence[int], *, max_tokens: int, max_size: int | None = None, min_fill: float = 0.0
) -> list[list[int]]:
    """Return the indices of each batch. The longest come first, so that an out-of-memory error is raised early.

    A padded batch has at most `max_tokens` tokens, unless it is one sequence, and at most `max_size` sequences. Each
    is at least `min_fill` times as long as the longest.
    """
    batches: list[list[int]] = []
    max_length = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        is_full = not batches or len(batches[-1]) == max_size or (len(batches[-1]) + 1) * max_length > max_tokens
        if is_full or lengths[index] < min_fill * max_length:
            batches.append([])
            max_length = lengths[index]
        batches[-1].append(index)
    return batches
