"""A small shop: shopper -> edge (HTTP) -> orders (grpc.aio) -> inventory (blocking gRPC)."""
