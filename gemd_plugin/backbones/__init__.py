"""Networks that turn images into maps."""
