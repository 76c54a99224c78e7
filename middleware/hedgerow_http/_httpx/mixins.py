"""What an intercepted httpx client has in front of its own class.

`send` begins an exchange. Closing ends the calls that wait for a retry, and `with` does not call `close`.
"""

import functools
from collections.abc import Callable
from typing import Any

from hedgerow.adapter import Client
from hedgerow.adapter._toolkit import Mixin
from hedgerow_http._client.exchange import Exchange

_CLOSED = functools.partial(RuntimeError, "Cannot send a request, as the client has been closed.")


class _Intercepted(Mixin):
    _hedgerow: Client | None  # None in a copy, since closing that must end no call
    _hedgerow_exchange: Callable[[object, Any, dict[str, object]], Exchange]

    def __copy__(self) -> object:
        other = object.__new__(type(self))
        vars(other).update(vars(self), _hedgerow=None)
        return other

    def _hedgerow_close(self) -> None:
        if self._hedgerow is not None:
            self._hedgerow.close(_CLOSED)


class BlockingMixin(_Intercepted):
    def send(self, request: object, *args: object, hedgerow_own: Any = None, **options: object) -> Any:
        with self._hedgerow_exchange(self, request, options):
            return (hedgerow_own or super().send)(request, *args, **options)  # type: ignore[misc]

    def close(self) -> None:
        self._hedgerow_close()
        super().close()  # type: ignore[misc]

    def __exit__(self, *exc_info: object) -> Any:
        self._hedgerow_close()
        return super().__exit__(*exc_info)  # type: ignore[misc]


class AsyncMixin(_Intercepted):
    async def send(self, request: object, *args: object, hedgerow_own: Any = None, **options: object) -> Any:
        with self._hedgerow_exchange(self, request, options):
            return await (hedgerow_own or super().send)(request, *args, **options)  # type: ignore[misc]

    async def aclose(self) -> None:
        self._hedgerow_close()
        await super().aclose()  # type: ignore[misc]

    async def __aexit__(self, *exc_info: object) -> Any:
        self._hedgerow_close()
        return await super().__aexit__(*exc_info)  # type: ignore[misc]
