"""Concepts, facts, the library that contains them, and its file format. This package does not import PEFT."""
