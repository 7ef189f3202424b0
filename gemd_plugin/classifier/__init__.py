"""A classifier for a user's own photos."""
