"""What the adapters for requests and botocore share."""
