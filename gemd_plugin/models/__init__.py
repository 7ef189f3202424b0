"""Backbones, whole models and their checkpoints."""
