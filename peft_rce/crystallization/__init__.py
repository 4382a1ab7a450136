"""Concepts as a stock PEFT LoRA (section 4.5 of the paper)."""

from .api import LossyError, crystallize, crystallize_each
from .existing import crystallized_in
from .export import Crystal
from .report import CrystalReport, Gap
from .settings import CrystalSettings

__all__ = [
    "Crystal",
    "CrystalReport",
    "CrystalSettings",
    "Gap",
    "LossyError",
    "crystallize",
    "crystallize_each",
    "crystallized_in",
]
