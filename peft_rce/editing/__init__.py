"""Changing a library outside a training loop."""

# This runs the registration, which needs the modules below, before any of them is partially imported.
import peft  # noqa: F401
