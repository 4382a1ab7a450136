"""Utilities that are independent of RCE, with one module for each subject."""
