"""What the adapters of all HTTP client libraries share."""
