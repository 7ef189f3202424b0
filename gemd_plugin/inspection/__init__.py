"""What `gemd data` shows of a dataset: its unreadable files, its duplicates and a sheet of its images."""
