"""The readers of datasets (folders, tables, benchmarks and Meta-Dataset's records), and the link to learn2learn."""
