"""Where spans, metrics and log records go."""
