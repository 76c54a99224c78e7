"""The deadline on PostgreSQL, for every driver and ORM."""
