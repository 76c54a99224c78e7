"""Runs the shop under faults and counts what its servers see. A real service needs none of this."""
