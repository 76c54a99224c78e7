"""Every use of the private parts of httpx 0.28 and 0.29, httpx2 2.18, and their httpcore."""
