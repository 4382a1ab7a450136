"""Range checks of numeric arguments."""

import math


def require_positive(name: str, value: float | None) -> None:
    """Raise `ValueError` unless `value` of the parameter `name` is None, or positive and finite."""
    if value is not None and not 0 < value < math.inf:
        raise ValueError(f"`{name}` must be a positive number, but got {value}")


def require_at_least(name: str, value: int | None, minimum: int) -> None:
    """Raise `ValueError` unless `value` of the parameter `name` is None or at least `minimum`."""
    if value is not None and value < minimum:
        raise ValueError(f"`{name}` must be at least {minimum}, but got {value}")


def require_seed(seed: int) -> None:
    """Raise `ValueError` unless `seed` is valid for NumPy, whose range is the narrowest."""
    if not 0 <= seed < 2**32:
        raise ValueError(f"`seed` must be between 0 and {2**32 - 1}, but got {seed}")
