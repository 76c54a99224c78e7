"""What users ask for: settings, the patterns that choose them, and the files that hold them."""
