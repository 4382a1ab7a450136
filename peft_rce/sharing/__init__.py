"""Saved adapters: joining and exporting libraries, atomic saves, the model card and the Hub."""

# This runs the registration, which needs the modules below, before any of them is partially imported.
import peft  # noqa: F401
