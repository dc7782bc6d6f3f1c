"""Where metadata is: the one parser of its URLs."""

import os
import re
from dataclasses import dataclass, field
from typing import NamedTuple, Self
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from softub._base import InvalidSetting
from softub._coord._metadata._interface import Metadata, StoreError

# Each kind's name, its default port, and the start of its variables' names.
_ETCD, _REDIS = ("etcd", 2379, "SOFTUB_ETCD"), ("Redis", 6379, "MC_REDIS")
_KINDS = {"etcd": _ETCD, "http": _ETCD, "https": _ETCD, "redis": _REDIS, "rediss": _REDIS}
_HTTP_PORTS = {"http://": 80, "https://": 443}
_TLS_FILES = {"cacert", "cert", "key"}
_HAS_PORT_OR_LOGIN = re.compile(r"[^/]+:\d+([/,;?].*)?|.*:.*@.*")
# The last @ ends the password, which can therefore hold any character.
_SERVERS = re.compile(r"((?:\w+://){0,2})(?:(.*)@)?([^?]*)\??(.*)", re.DOTALL)


class Member(NamedTuple):
    host: str
    port: int
    has_tls: bool


@dataclass(frozen=True)
class Url:
    kind: str
    # With no secret, for people.
    shown: str
    # With its password and absolute paths, for another process to parse.
    text: str = field(repr=False)
    members: tuple[Member, ...] = ()
    user: str = ""
    password: str = field(default="", repr=False)
    tls_files: dict[str, str] = field(default_factory=dict)
    database: int = 0
    # An HTTP metadata server's, without its first slash.
    path: str = ""

    @classmethod
    def parse(cls, text: str, default: str = "etcd", *, for_engine: bool = False) -> Self:
        """`default` is "file", or the scheme of text that has none and is not plainly a path.

        For an engine, HTTP with a path is Mooncake's metadata server, which `open` does not take.
        """
        text = text.strip()
        if "://" not in text:
            is_server = _HAS_PORT_OR_LOGIN.fullmatch(text) and not os.path.exists(text)
            if text.startswith(("/", "./", "../")) or (default == "file" and not is_server):
                return cls("SQLite", os.path.abspath(text), os.path.abspath(text))
        try:
            return cls._parse_servers(text, "etcd" if default == "file" else default, for_engine)
        except InvalidSetting as error:
            problem = str(error)
        except ValueError:
            problem = "a malformed address, option or database number"
        # No part of the text is repeated, since any might be a password.
        raise InvalidSetting(
            f"the store's URL has {problem}; give ./FILE, http://HOST:PORT, etcd://HOST:PORT or "
            "redis://HOST:PORT. etcd's members have commas between, USER:PASSWORD@ may come "
            "first, and ?cacert=FILE&cert=FILE&key=FILE last. MC_REDIS_DB_INDEX is a number"
        ) from None

    @classmethod
    def _parse_servers(cls, text: str, default: str, for_engine: bool) -> Self:
        # A list may repeat the scheme and the login for each member.
        groups = [_SERVERS.findall(each)[0] for each in re.split(r"[,;]\s*(?=\w+://)", text)]
        schemes, logins, lists, queries = zip(*groups, strict=True)
        found, *others = {_KINDS.get(each.partition(":")[0].lower() or default) for each in schemes}
        if found is None or others:
            raise InvalidSetting("an unknown scheme, or several")
        scheme = schemes[0].lower() or f"{default}://"
        if for_engine and scheme in _HTTP_PORTS and lists[0].partition("/")[2].strip("/"):
            found = "HTTP", _HTTP_PORTS[scheme], "SOFTUB_HTTP"
        kind, port, variables = found
        login, *other_logins = set(logins) - {""} or {""}
        if other_logins or re.match("[^:]*[/?=]", login):
            raise InvalidSetting("several logins, or something else before its @")
        options = parse_qsl("&".join(filter(None, queries)), strict_parsing=True)
        files = {name: os.path.abspath(path) for name, path in options}
        members, path = [], ""
        for scheme, servers in zip(schemes, lists, strict=True):
            has_tls = bool(files) or scheme.lower().endswith(("https://", "rediss://"))
            for server in re.split("[,;]", servers):
                at = urlsplit(f"//{server.strip()}")
                if (path := at.path.strip("/")) and kind == "etcd":
                    raise InvalidSetting("a path, which only an engine's HTTP metadata server has")
                if not at.hostname or not re.fullmatch(r"[\w.:%-]+", at.hostname):
                    raise InvalidSetting("a missing or malformed host")
                members.append(Member(at.hostname, at.port or port, has_tls))
        if files.keys() - _TLS_FILES or (kind != "etcd" and len(members) > 1):
            raise InvalidSetting("an unknown option, or several Redis or HTTP servers")
        user, _, password = map(unquote, login.partition(":"))
        head = schemes[0] or ("http://" if default == "etcd" else f"{default}://")
        rest = ",".join(map(str.__add__, ("", *schemes[1:]), lists))
        return cls(
            kind,
            head + rest,
            f"{head}{login and login + '@'}{rest}{'?' + urlencode(files) if files else ''}",
            tuple(members),
            user or os.environ.get(f"{variables}_USERNAME", ""),
            password or os.environ.get(f"{variables}_PASSWORD", ""),
            files,
            int(path or os.environ.get("MC_REDIS_DB_INDEX") or 0) if kind == "Redis" else 0,
            path,
        )

    def open(
        self, root: str, *, durable: bool = True, resident: bool = False, waits: bool = True
    ) -> Metadata:
        """The keys under `root`, which ends in a slash. The options are those of `Sqlite`."""
        # Only the back end in use is loaded.
        try:
            if self.kind == "etcd":
                from softub._coord._metadata._etcd import Etcd

                return Etcd(self, root, resident=resident)
            if self.kind == "Redis":
                from softub._coord._metadata._redis import Redis

                return Redis(self, root)
        except ImportError as error:
            advice = f"pip install 'softub[{self.kind.lower()}]'"
            raise StoreError(f"a store in {self.kind} needs {error.name}; {advice}") from None
        from softub._coord._metadata._sqlite import Sqlite

        return Sqlite(self.text, root, durable=durable, resident=resident, waits=waits)


# A new store at each `open`, for virtual time.
IN_MEMORY = Url("SQLite", ":memory:", ":memory:")
