"""The one way from pictures, or ready features, to descriptions."""
