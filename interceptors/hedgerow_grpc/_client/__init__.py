"""Blocking channels, and what they share with asyncio's."""
