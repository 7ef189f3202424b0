"""`gemd eval --experiment`: several evaluations from one file, into one results file."""
