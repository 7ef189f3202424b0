"""Heads compared on the same episodes, over cached feature maps."""
