"""Servers of `grpc.aio`."""
