"""Patch matches and class activation maps."""
