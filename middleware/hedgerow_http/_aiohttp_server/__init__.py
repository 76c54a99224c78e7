"""The middleware for aiohttp's server."""
