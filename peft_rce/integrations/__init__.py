"""The changes that RCE makes to PEFT, transformers and torch."""
