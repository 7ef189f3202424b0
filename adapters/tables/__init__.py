"""Reading tables of labels and lists of splits: which files, which columns, and which image each row means."""
