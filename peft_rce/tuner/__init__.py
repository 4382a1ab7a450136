"""The PEFT tuner: its config, and the model and the layer that inject adapters into a base model."""

# This runs the registration, which needs all the modules below, before any of them is partially imported.
import peft  # noqa: F401
