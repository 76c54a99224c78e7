"""Hedgerow beside two plain clients, in generated worlds and virtual time."""
