"""Where images come from: folders, benchmark layouts, Meta-Dataset's records and learn2learn."""
