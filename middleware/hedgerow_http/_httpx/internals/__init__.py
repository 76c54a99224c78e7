"""Every use of the private parts of httpx, httpx2 and their httpcore. Each belongs to a named repair."""
