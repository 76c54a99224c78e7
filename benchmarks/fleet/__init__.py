"""Fleets in trouble, simulated in virtual time with the real engine."""
