"""Which requests an overloaded server refuses."""
