"""A backbone and a head, assembled into one module."""
