"""The published heads that GEMD is compared with."""
