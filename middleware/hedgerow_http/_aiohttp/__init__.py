"""The adapter for aiohttp's client."""
