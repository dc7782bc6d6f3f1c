"""Requests to the JSON gateway of an etcd cluster: failover, login and TLS."""

import os
import re
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import urllib3
from urllib3.exceptions import HTTPError, NewConnectionError, SSLError

from softub._coord._metadata._interface import TIMEOUT, StoreDown, StoreError, StoreSilent
from softub._coord._metadata._url import Member, Url

# Seconds. A cluster gets time for an election, and a member's timeout doubles with each round.
_CLUSTER_TIMEOUT = 10.0
_FIRST_TIMEOUT = 1.0
_ROUND_INTERVAL = 0.1
# A member that is cut off from the leader then refuses at once.
_HEADERS = {"Grpc-Metadata-Hasleader": "true"}
_NEEDS_LOGIN = re.compile("user name is empty|permission denied|auth token|auth store is old")
_ADVICE = {
    "space exceeded": "its quota is full, so it takes no writes: compact and defragment it, and "
    "run `etcdctl alarm disarm`",
    "too large|larger than max": "raise etcd's --max-request-bytes",
    "too many operations": "raise etcd's --max-txn-ops to 128",
    "user name is empty|authentication failed|permission denied": "give a user that may use these "
    "keys, and its password, as USER:PASSWORD@ or in SOFTUB_ETCD_USERNAME and SOFTUB_ETCD_PASSWORD",
    "SSL|CommonName": "check the files of ?cacert=FILE&cert=FILE&key=FILE",
    "": "check that etcd 3.4 or later serves clients at that URL",
}


class Client:
    """A request may be sent more than once, so it must be safe to repeat."""

    def __init__(self, url: Url) -> None:
        self._url = url
        self._connections = urllib3.PoolManager(
            maxsize=8,
            retries=False,
            ca_certs=url.tls_files.get("cacert") or os.environ.get("REQUESTS_CA_BUNDLE"),
            cert_file=url.tls_files.get("cert"),
            key_file=url.tls_files.get("key"),
        )
        self._members = url.members
        self._has_answered = False
        self._token = None if url.user else ""

    def call(self, path: str, request: Any, timeout: float = _FIRST_TIMEOUT) -> Any:
        """The first reply that a member gives within `timeout`. A watch's is a stream."""
        is_cluster = len(self._members) > 1
        deadline = time.monotonic() + (_CLUSTER_TIMEOUT if is_cluster else TIMEOUT)
        timeout = timeout if is_cluster else TIMEOUT
        while True:
            members, problems = self._members, []
            may_recover = is_down = False
            for n, member in enumerate(members):
                try:
                    reply = self._as_user(partial(self._send, member, timeout), path, request)
                except HTTPError as error:
                    problems.append(_cause(error))
                    may_recover |= not isinstance(error, NewConnectionError | SSLError)
                    is_down |= self._has_answered and isinstance(error, NewConnectionError)
                else:
                    self._has_answered = True
                    self._members = members[n:] + members[:n]
                    return reply
            if not may_recover or time.monotonic() > deadline:
                kind = StoreSilent if may_recover else StoreDown if is_down else StoreError
                raise kind(*self._failure(", ".join(dict.fromkeys(problems))).args)
            time.sleep(_ROUND_INTERVAL)
            timeout = min(2 * timeout, TIMEOUT)

    def close(self) -> None:
        self._connections.clear()

    def _as_user(self, send: Callable[[str, Any, str], Any], path: str, request: Any) -> Any:
        if self._token is not None:
            try:
                return send(path, request, self._token)
            except StoreError as error:
                if not (self._url.user and _NEEDS_LOGIN.search(str(error))):
                    raise
        login = {"name": self._url.user, "password": self._url.password}
        try:
            token = send("auth/authenticate", login, "")["token"]
        except StoreError as error:
            if "authentication is not enabled" not in str(error):
                raise
            token = ""
        self._token = token
        return send(path, request, token)

    def _send(self, member: Member, timeout: float, path: str, request: Any, token: str) -> Any:
        """Raises HTTPError if another member or a later try might do better."""
        scheme = "https" if member.has_tls else "http"
        response = self._connections.connection_from_host(member.host, member.port, scheme).request(
            "POST",
            f"/v3/{path}",
            json=request,
            headers=_HEADERS | ({"Authorization": token} if token else {}),
            timeout=timeout,
            preload_content=path != "watch",
        )
        if path == "watch" and response.status == 200:
            return response
        try:
            reply = dict(response.json())
        except (TypeError, ValueError):
            reply = {"message": response.data.decode(errors="replace")}
        # A reply in a stream, as to a renewal, has one more layer.
        reply = next((reply[k] for k in ("result", "error") if type(reply.get(k)) is dict), reply)
        if "header" in reply:
            return reply
        problem = " ".join(str(reply.get("message") or f"status {response.status}").split())
        is_busy = response.status >= 500 or "too many requests" in problem
        if is_busy and not _NEEDS_LOGIN.search(problem):
            raise HTTPError(problem)
        raise self._failure(problem)

    def _failure(self, problem: str) -> StoreError:
        advice = next(text for sign, text in _ADVICE.items() if re.search(sign, problem))
        return StoreError(f"cannot use {self._url.shown} as etcd: {problem:.300}; {advice}")


def _cause(error: HTTPError) -> str:
    if isinstance(error, SSLError):
        return f"SSL failed: {error}"
    return str(getattr(error.__cause__, "strerror", None) or error.__cause__ or error).lower()
