"""Access to a transformers model: its decoder, its cache, its loss, and auxiliary forward passes."""

# This runs the registration, which needs the modules below, before any of them is partially imported.
import peft  # noqa: F401
