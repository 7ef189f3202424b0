"""The thirteen official datasets: their classes, and their conversion from the downloads."""
