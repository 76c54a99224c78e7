"""The part of `hedgerow.botocore` that reaches its sockets."""
