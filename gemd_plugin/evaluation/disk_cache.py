"""Moved to `describing`."""

from gemd_plugin.describing.disk_cache import DEFAULT_DISK_GB, DEFAULT_MEMORY_GB, DiskCache  # noqa: F401
