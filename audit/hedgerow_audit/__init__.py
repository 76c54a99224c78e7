"""`hedgerow audit`. It has no Python API, and the library never imports it."""
