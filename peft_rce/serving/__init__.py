"""The OpenAI-compatible server, and the gateway for vLLM and llama.cpp. They need the `serve` extra."""

# This runs the registration before any module below is partially imported.
import peft  # noqa: F401
