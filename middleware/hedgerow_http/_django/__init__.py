"""What the ASGI and WSGI middlewares need of Django."""
