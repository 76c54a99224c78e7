"""The store for many machines: a hash for each key, changed only by scripts, timed by Redis's clock."""

import contextlib
import math
import re
from collections.abc import Sequence
from typing import Any, cast

import redis

from hedgerow._base.errors import ConfigError
from hedgerow._serving.idempotency import store
from hedgerow._serving.idempotency.store import Failure, Hold, Operation, Record, Result
from hedgerow._telemetry.log import logger

_PREFIX = "hedgerow:idempotency:"
_CONNECT_SECONDS = 2.0
_REPLY_SECONDS = 5.0
# Longer than TCP goes on delivering a command whose connection we have closed.
_RELEASED_MS = 15 * 60 * 1000

# KEYS: the record's plain name, the mark of a released owner. ARGV: the service, the owner.
# Redis's own error for a command in a script does not say which it was, so `call` adds that.
_LOCATE = """
local function call(command, ...)
  local reply = redis.pcall(command, ...)
  if type(reply) == 'table' and reply.err then error('refused ' .. command .. ': ' .. reply.err) end
  return reply
end
local first = call('HGET', KEYS[1], 'service')
local record = KEYS[1]
if first and first ~= ARGV[1] then record = KEYS[1] .. ':' .. ARGV[1] end
"""
# Further ARGV: fingerprint, lease, ttl, maybe answer.
_HOLD = f"""{_LOCATE}
if call('EXISTS', KEYS[2]) == 1 then return redis.error_reply('RELEASED owner') end
local time = call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local format, owner, fingerprint, started, lease_ends, answer = unpack(
  call('HMGET', record, 'format', 'owner', 'fingerprint', 'started', 'lease_ends', 'answer'))
if format and format ~= '{store.FORMAT}' then return {{0}} end
if format and owner ~= ARGV[2] then
  return {{{store.FORMAT}, fingerprint, now - started, lease_ends - now, answer or nil}}
end
if answer then return {{}} end
local lease = ARGV[6] and 0 or ARGV[4]
call('HSET', record, 'format', {store.FORMAT}, 'service', ARGV[1], 'owner', ARGV[2], 'fingerprint', ARGV[3],
  'started', started or now, 'lease_ends', now + lease)
if ARGV[6] then call('HSET', record, 'answer', ARGV[6]) end
call('PEXPIRE', record, lease + ARGV[5])
if record ~= KEYS[1] then
  local longest = math.max(call('PTTL', KEYS[1]), lease + ARGV[5])
  if first ~= '{store.SEVERAL_SERVICES}' then call('RENAME', KEYS[1], KEYS[1] .. ':' .. first) end
  call('HSET', KEYS[1], 'format', {store.PLACEHOLDER_FORMAT}, 'service', '{store.SEVERAL_SERVICES}')
  call('PEXPIRE', KEYS[1], longest)
end
return {{}}
"""
_RELEASE = f"""{_LOCATE}
if call('HGET', record, 'owner') == ARGV[2] then call('DEL', record) end
call('SET', KEYS[2], '', 'PX', {_RELEASED_MS})
return {{}}
"""

_REFUSED_COMMAND = re.compile(r"refused ([A-Z]+): ")
_FULL = "it is out of memory (OOM)"
_RELEASED = "the claim was already released"
# Redis's wording differs between versions, and its messages may quote a user's name or a command.
_REASONS = {
    re.compile(r"READONLY|read only"): "it is a read-only replica (READONLY)",
    re.compile(r"NOPERM|ACL|permission|can't (run|access)"): "the user's ACL denies it (NOPERM)",
    re.compile(r"OOM|maxmemory"): _FULL,
    re.compile(r"MISCONF"): "it cannot write to its disk (MISCONF)",
    re.compile(r"MASTERDOWN|NOREPLICAS"): "it has lost its primary or its replicas",
    re.compile(r"CROSSSLOT|MOVED|same slot"): "it is a Cluster",
    re.compile(r"RELEASED"): _RELEASED,
}


class RedisStore:
    def __init__(self, url: str, service: str, accept_loss: bool) -> None:
        if not service:
            raise ConfigError(
                "service is required with a Redis store: name this service, as in service='orders', "
                "so that its records are kept apart from those of others"
            )
        try:
            self._client = redis.Redis.from_url(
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
        self._service = service
        self._inspects = not accept_loss
        try:
            with contextlib.suppress(redis.RedisError, OSError):  # then it is inspected once it is reached
                self._connect()
        finally:
            self.disconnect()

    def disconnect(self) -> None:
        self._connected = False
        self._client.connection_pool.disconnect()

    def apply(self, operations: Sequence[Operation]) -> list[Result]:
        try:
            if not self._connected:
                # Claims that were never sent need no release, so an outage leaves no backlog of them.
                self._connect()
            pipeline = self._client.pipeline(transaction=False)
            for operation in operations:
                pipeline.eval(*self._script_call(operation))
            replies = pipeline.execute(raise_on_error=False)
        except (redis.RedisError, OSError, ConfigError) as error:
            cause = str(error) if isinstance(error, ConfigError) else type(error).__name__
            failure = Failure(cause, maybe_applied=self._connected)
            self.disconnect()
            return [failure] * len(operations)
        results = [_result(reply) for reply in replies]
        causes = (result.cause for result in results if isinstance(result, Failure))
        if not all(cause.endswith((_FULL, _RELEASED)) for cause in causes):
            self.disconnect()  # after a failover, the name leads to the new primary
        return results

    def _connect(self) -> None:
        """Every connection is inspected, since a restart or a failover may have changed the settings."""
        self._client.ping()
        if self._inspects and (changes := self._settings_to_change()):
            raise ConfigError(
                "store: this Redis can forget keys, which would then run again. "
                f"Set {' and '.join(changes)}, or pass accept_loss=True where you cannot, as on ElastiCache"
            )
        self._connected = True

    def _settings_to_change(self) -> list[str]:
        try:
            info = cast(dict[str, object], self._client.info())
        except redis.ResponseError as error:
            denied = isinstance(error, redis.exceptions.NoPermissionError)
            if not denied and "unknown command" not in str(error):
                raise
            self._inspects = False
            logger.warning("Redis forbids INFO, so check yourself that it keeps idempotency keys")
            return []
        changes = []
        if info.get("aof_enabled") == 0:
            changes.append("'appendonly yes'")
        if info.get("maxmemory") and info.get("maxmemory_policy", "noeviction") != "noeviction":
            changes.append("'maxmemory-policy noeviction'")
        return changes

    def _script_call(self, operation: Operation) -> tuple[Any, ...]:
        keys = (2, f"{_PREFIX}{operation.name.hex()}", f"{_PREFIX}released:{operation.owner.hex()}")
        if not isinstance(operation, Hold):
            return (_RELEASE, *keys, self._service, operation.owner)
        lease, ttl = math.ceil(operation.lease * 1000), math.ceil(operation.ttl * 1000)
        answer = () if operation.answer is None else (operation.answer,)
        return (_HOLD, *keys, self._service, operation.owner, operation.fingerprint, lease, ttl, *answer)


def _failure(error: Exception) -> Failure:
    message = str(error)
    command = found[1] if (found := _REFUSED_COMMAND.search(message)) else "EVAL"
    reason = next((text for form, text in _REASONS.items() if form.search(message)), type(error).__name__)
    # A script is not rolled back, and these commands follow its first write.
    return Failure(f"Redis refused {command}: {reason}", command in ("PEXPIRE", "PTTL", "RENAME"))


def _result(reply: Exception | list[Any]) -> Result:
    if isinstance(reply, Exception):
        return _failure(reply)
    if not reply:
        return None
    if reply[0] != store.FORMAT:
        return Record(reply[0])
    _, fingerprint, age, lease_left, *answer = reply
    return Record(store.FORMAT, fingerprint, age / 1000, lease_left / 1000, *answer)
