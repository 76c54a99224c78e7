"""Finds faults in a running program. `watch` runs in the audit, and the rest in the program."""
