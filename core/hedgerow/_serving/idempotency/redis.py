"""The store for many machines: a hash for each key, changed only by scripts, timed by Redis's clock."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import redis

from hedgerow._base.errors import ConfigError
from hedgerow._serving.idempotency.store import FORMAT, Failure, Hold, Operation, Record, Result
from hedgerow._telemetry.log import logger

_PREFIX = "hedgerow:idempotency:"
_CONNECT_SECONDS = 2.0
_REPLY_SECONDS = 5.0
# Longer than TCP goes on delivering a command whose connection we have closed.
_RELEASED_MS = 15 * 60 * 1000

# KEYS: the record, the mark of a released owner. ARGV: format, owner, fingerprint, lease, ttl, maybe answer.
_HOLD = """
if redis.call('EXISTS', KEYS[2]) == 1 then return redis.error_reply('RELEASED owner') end
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local format, owner, fingerprint, started, lease_ends, answer = unpack(
  redis.call('HMGET', KEYS[1], 'format', 'owner', 'fingerprint', 'started', 'lease_ends', 'answer'))
if format and format ~= ARGV[1] then return {0} end
if format and owner ~= ARGV[2] then
  return {tonumber(format), fingerprint, now - started, lease_ends - now, answer or nil}
end
if answer then return {} end
local lease = ARGV[6] and 0 or ARGV[4]
redis.call('HSET', KEYS[1], 'format', ARGV[1], 'owner', ARGV[2], 'fingerprint', ARGV[3],
  'started', started or now, 'lease_ends', now + lease)
if ARGV[6] then redis.call('HSET', KEYS[1], 'answer', ARGV[6]) end
redis.call('PEXPIRE', KEYS[1], lease + ARGV[5])
return {}
"""
# The same KEYS. ARGV: owner, how long to keep its mark.
_RELEASE = """
if redis.call('HGET', KEYS[1], 'owner') == ARGV[1] then redis.call('DEL', KEYS[1]) end
redis.call('SET', KEYS[2], '', 'PX', ARGV[2])
return {}
"""


class RedisStore:
    def __init__(self, url: str) -> None:
        try:
            self._client: Any = redis.Redis.from_url(
                url, socket_connect_timeout=_CONNECT_SECONDS, socket_timeout=_REPLY_SECONDS
            )
            pool = self._client.connection_pool
            pool.connection_class(**pool.connection_kwargs)  # checks the options, and does not connect
            usable = not pool.connection_kwargs.get("decode_responses")
        except (ValueError, TypeError, redis.RedisError):
            usable = False
        # Raised out here so that it has no context: redis-py's error may quote a part of the password.
        if not usable:
            raise ConfigError("store: the Redis URL is malformed, or has an option that cannot be used")
        self._reachable = False
        self._inspected = False

    def disconnect(self) -> None:
        self._reachable = False
        self._client.connection_pool.disconnect()

    def apply(self, operations: Sequence[Operation]) -> list[Result]:
        try:
            if not self._reachable:
                # Claims that were never sent need no release, so an outage leaves no backlog of them.
                self._client.ping()
                self._inspect()
                self._reachable = True
            pipeline = self._client.pipeline(transaction=False)
            for operation in operations:
                pipeline.eval(*_script_call(operation))
            replies = pipeline.execute(raise_on_error=False)
        except (redis.RedisError, OSError) as error:
            failure = Failure(type(error).__name__, maybe_applied=self._reachable)
            self.disconnect()
            return [failure] * len(operations)
        if any(isinstance(reply, redis.ReadOnlyError) for reply in replies):
            self.disconnect()  # after a failover, the name leads to the new primary
        return [_result(reply) for reply in replies]

    def _inspect(self) -> None:
        if self._inspected:
            return
        with contextlib.suppress(redis.ResponseError):  # some hosts forbid INFO
            info = self._client.info()
            if info.get("aof_enabled") == 0:
                logger.warning("Redis forgets idempotency keys when it restarts: set appendonly yes")
            if info.get("maxmemory") and info.get("maxmemory_policy") != "noeviction":
                logger.warning("Redis may evict idempotency keys: set maxmemory-policy noeviction")
        self._inspected = True


def _script_call(operation: Operation) -> tuple[object, ...]:
    keys = (2, f"{_PREFIX}{operation.name.hex()}", f"{_PREFIX}released:{operation.owner.hex()}")
    if not isinstance(operation, Hold):
        return (_RELEASE, *keys, operation.owner, _RELEASED_MS)
    lease, ttl = math.ceil(operation.lease * 1000), math.ceil(operation.ttl * 1000)
    answer = () if operation.answer is None else (operation.answer,)
    return (_HOLD, *keys, FORMAT, operation.owner, operation.fingerprint, lease, ttl, *answer)


def _result(reply: Any) -> Result:
    if isinstance(reply, Exception):
        return Failure(type(reply).__name__)
    if not reply:
        return None
    if reply[0] != FORMAT:
        return Record(reply[0])
    _, fingerprint, age, lease_left, *answer = reply
    return Record(FORMAT, fingerprint, age / 1000, lease_left / 1000, *answer)
