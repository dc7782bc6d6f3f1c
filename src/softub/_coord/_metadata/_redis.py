"""Metadata in one Redis server. Every operation is a script, and so atomic.

Values are plain strings. The sorted set ROOT#order has the keys, so that listing never scans the
database, and the hash ROOT#index has each one's lease, or 0. A key whose lease has ended is deleted
when it is next read. For a while, ROOT#log/REVISION has the next revision and the keys it changed.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from softub._coord._metadata._interface import (
    RECEIPT_TTL,
    TIMEOUT,
    Changes,
    Expected,
    StoreDown,
    StoreError,
    StoreSilent,
    Values,
    is_followed,
    new_id,
)
from softub._coord._metadata._url import Url

_PRELUDE = """
local root, request = KEYS[1], cjson.decode(ARGV[1])
local own = root:sub(1, -2) .. '#'
local index, order, leases, log = own .. 'index', own .. 'order', own .. 'leases/', own .. 'log/'
local function is_beside(key) return key:sub(1, 1) == '#' end
local function path(key) return is_beside(key) and own .. key:sub(2) or root .. key end
local function delete(key)
  redis.call('DEL', path(key))
  redis.call('HDEL', index, key)
  redis.call('ZREM', order, key)
end
local function ended(lease) return lease ~= '0' and not redis.call('GET', leases .. lease) end
local function get(key)
  if ended(redis.call('HGET', index, key) or '0') then delete(key) end
  return redis.call('GET', path(key))
end
local function list(prefix, found)
  local keys = redis.call('ZRANGEBYLEX', order, '[' .. prefix, '(' .. prefix .. string.char(255))
  for _, key in ipairs(keys) do
    local text = is_beside(key) == is_beside(prefix) and get(key)
    if text then table.insert(found, {key, text}) end
  end
  return found
end
"""
_GRANT = "redis.call('SET', leases .. request[1], request[2], 'EX', request[2])"
_RENEW = "return redis.call('EXPIRE', leases .. request, redis.call('GET', leases .. request) or 0)"
_CHANGES = """
local at, beside = unpack(request)
local revision, found, seen = get('revision'), {}, {}
while not at or at ~= revision do
  local entry = at and redis.call('GET', log .. at)
  if not entry or seen[entry] then return {revision, list(beside, list('', {})), 1} end
  local following, keys = unpack(cjson.decode(entry))
  for _, key in ipairs(keys) do table.insert(found, {key, get(key)}) end
  at, seen[entry] = following, true
end
return {revision, found, 0}
"""
# The first try to arrive leaves a receipt with its outcome, which later ones only read.
_TRANSACT = """
local expected, changes, lease, id, ttl = unpack(request)
local receipt = own .. 'receipts/' .. id
if not redis.call('SET', receipt, 'refused', 'NX', 'EX', ttl) then
  return redis.call('GET', receipt)
end
if ended(lease) then return end
for key, text in pairs(expected) do
  local found = get(key) or cjson.null
  if type(text) == 'table' then
    if found == cjson.null or found == text[1] or found:sub(1, #text[1]) ~= text[1] then return end
  elseif found ~= text then return end
end
local before = type(changes.revision) == 'string' and get('revision')
if before then
  local keys = {}
  for key in pairs(changes) do table.insert(keys, key) end
  redis.call('SET', log .. before, cjson.encode({changes.revision, keys}), 'EX', ttl)
end
for key, text in pairs(changes) do
  if text == cjson.null then delete(key) else
    redis.call('SET', path(key), text)
    redis.call('ZADD', order, 0, key)
    redis.call('HSET', index, key, lease)
    redis.pcall('PUBLISH', path(key), '')
  end
end
redis.call('SET', receipt, 'applied', 'EX', ttl)
return 'applied'
"""


class Redis:
    def __init__(self, url: Url, root: str) -> None:
        ((host, port, has_tls),) = url.members
        self._name = url.shown
        self._root = root
        self._has_answered = False
        self._client: Any = redis.Redis(
            host,
            port,
            db=url.database,
            username=url.user or None,
            password=url.password or None,
            ssl=has_tls,
            ssl_check_hostname=True,
            ssl_ca_certs=url.tls_files.get("cacert"),
            ssl_certfile=url.tls_files.get("cert"),
            ssl_keyfile=url.tls_files.get("key"),
            socket_timeout=TIMEOUT,
            socket_connect_timeout=TIMEOUT,
            retry=Retry(NoBackoff(), 1, (redis.ConnectionError,)),
            retry_on_error=[redis.ConnectionError],
            decode_responses=True,
            encoding_errors="replace",
        )

    def get(self, key: str) -> str | None:
        found: str | None = self._run("return get(request)", key)
        return found

    def list(self, prefix: str = "") -> dict[str, str]:
        found = self._run("return list(request, {})", prefix)
        return {key.removeprefix(prefix): text for key, text in found}

    def changes(self, since: Changes | None, beside: str) -> Changes:
        at = since and since.revision
        revision, found, is_whole = self._run(_CHANGES, (at or False, beside))
        # A script's `false` arrives as None or as False, by the version of the protocol.
        texts = {
            key: text if isinstance(text, str) else None
            for key, text in found
            if is_followed(key, beside)
        }
        return Changes(revision or None, texts, bool(is_whole))

    def transact(self, expected: Expected, changes: Values, lease: int = 0) -> bool:
        request = dict(expected), dict(changes), str(lease), f"{new_id():x}", RECEIPT_TTL
        return bool(self._run(_TRANSACT, request) == "applied")

    def lease(self, ttl: int) -> int:
        lease = new_id()
        self._run(_GRANT, (str(lease), ttl))
        return lease

    def renew(self, lease: int) -> bool:
        return bool(self._run(_RENEW, str(lease)))

    def revoke(self, lease: int) -> None:
        self._run("redis.call('DEL', leases .. request)", str(lease))

    def watch(self, prefix: str) -> Iterator[None]:
        with self._reporting(), self._client.pubsub() as events:
            events.psubscribe("".join(f"\\{char}" for char in self._root + prefix) + "*")
            while True:
                # It also yields after a silence, in case the connection has died.
                events.get_message(timeout=TIMEOUT)
                yield

    def close(self) -> None:
        self._client.close()

    def _run(self, script: str, request: object) -> Any:
        with self._reporting():
            answer = self._client.eval(_PRELUDE + script, 1, self._root, json.dumps(request))
        self._has_answered = True
        return answer

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (redis.RedisError, OSError) as error:
            may_answer = isinstance(error, redis.TimeoutError | redis.BusyLoadingError)
            # Not its subclasses, such as that for a wrong password.
            is_down = self._has_answered and type(error) is redis.ConnectionError
            raise (StoreSilent if may_answer else StoreDown if is_down else StoreError)(
                f"cannot use {self._name}: {error!s:.300}; check that Redis serves clients there, "
                "with this user, password and certificate, and has memory to spare"
            ) from None
