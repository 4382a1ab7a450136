"""The routing decisions that `Concepts.trace` records."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..concepts.forward import LibraryForward


@dataclass
class Trace:
    """Which concept applied to which token.

    Attributes:
        ids: The concepts, in the order of the last axis.
        calls: The gates (b, t, n) of each forward pass, on the CPU.
    """

    ids: tuple[str, ...]
    calls: list[Tensor] = field(default_factory=list)

    @property
    def gates(self) -> Tensor:
        """The calls concatenated along the tokens, which for one `generate` is the prompt and then the completion."""
        if len(sizes := sorted({len(call) for call in self.calls})) != 1:
            raise ValueError(f"`gates` needs calls with one batch size, but got {sizes}; read `trace.calls` instead")
        return torch.cat(self.calls, dim=1)

    def record_forward(self, forward: LibraryForward) -> None:
        """Append the gates of `forward`, or raise `RuntimeError` if it trains a candidate or has another library."""
        if forward.candidate is not None and not forward.candidate.gradient_only:
            raise RuntimeError("`trace` cannot record a training pass; use evaluation mode or `torch.no_grad()`")
        if forward.library.ids != self.ids:
            raise RuntimeError(f"the library changed during the trace, from {self.ids} to {forward.library.ids}")
        self.calls.append(forward.get_gates().cpu())
