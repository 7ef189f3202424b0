"""Adapting a copy of a model to one support set."""
