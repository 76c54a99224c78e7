"""Blocking servers, and what they share with asyncio's."""
