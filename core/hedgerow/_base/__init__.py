"""What every layer stands on: the clock, errors, outcomes and wire formats."""
