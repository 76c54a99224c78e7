"""An incoming request, for every kind of server."""
