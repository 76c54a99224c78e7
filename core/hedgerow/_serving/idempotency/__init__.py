"""Idempotency keys on the server: one protocol, and the stores behind it."""
