"""The half of an intercepted channel that is the same for both of grpcio's APIs."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from hedgerow_grpc._client.call import Endpoint
from hedgerow_grpc._client.methods import SHAPES, GrpcClient, Ours


class ChannelSet(Ours):
    # One class for each of `SHAPES`.
    multi_callables: ClassVar[tuple[Callable[[Endpoint, set[Any]], Any], ...]]

    def __init__(self, client: GrpcClient, channels: Sequence[Any]) -> None:
        self._client = client
        self.channels = channels
        # Calls that have not ended. One that waits to retry is on no inner channel, yet `close` must end it.
        self.live: set[Any] = set()

    def _multi_callable(
        self, shape: str, method: str, request_serializer: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        callables = [
            getattr(each, shape)(method, request_serializer, *args, **kwargs) for each in self.channels
        ]
        streaming = shape.startswith("stream"), shape.endswith("stream")
        endpoint = Endpoint(
            self._client, self._client.operation(method, *streaming), callables, request_serializer
        )
        return self.multi_callables[SHAPES.index(shape)](endpoint, self.live)

    def unary_unary(self, *args: Any, **kwargs: Any) -> Any:
        return self._multi_callable("unary_unary", *args, **kwargs)

    def unary_stream(self, *args: Any, **kwargs: Any) -> Any:
        return self._multi_callable("unary_stream", *args, **kwargs)

    def stream_unary(self, *args: Any, **kwargs: Any) -> Any:
        return self._multi_callable("stream_unary", *args, **kwargs)

    def stream_stream(self, *args: Any, **kwargs: Any) -> Any:
        return self._multi_callable("stream_stream", *args, **kwargs)
