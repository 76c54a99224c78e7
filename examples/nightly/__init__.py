"""A nightly job, written carefully and carelessly, and the services that it calls."""
