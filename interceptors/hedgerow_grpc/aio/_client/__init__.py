"""Channels of `grpc.aio`."""
