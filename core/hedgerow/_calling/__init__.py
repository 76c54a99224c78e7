"""An outgoing call: the engine that decides, and the drivers that act."""
