"""The adapter for httpx and httpx2."""
