"""What a process learns about each dependency, shared by all calls to it."""
