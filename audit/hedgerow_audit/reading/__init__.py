"""Finds faults in source, without running it."""
