"""The ambient deadline, and the timers and threads that enforce it."""
