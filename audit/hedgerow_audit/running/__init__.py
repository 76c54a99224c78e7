"""Finds faults in a running program. All of this runs inside that program."""
