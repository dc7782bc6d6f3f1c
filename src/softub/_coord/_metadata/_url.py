"""Where metadata is: the one parser of its URLs."""

import os
import re
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from softub._base import InvalidSetting
from softub._coord._metadata._interface import Metadata, StoreError

_KINDS = {"etcd": "etcd", "http": "etcd", "https": "etcd", "redis": "Redis", "rediss": "Redis"}
_PORTS = {"etcd": 2379, "Redis": 6379}
_VARIABLES = {"etcd": "SOFTUB_ETCD", "Redis": "MC_REDIS"}
_TLS_FILES = {"cacert", "cert", "key"}
_HAS_PORT_OR_LOGIN = re.compile(r"[^/]+:(\d+(\?.*)?|.*@.*)")
# The last @ ends the password, which can therefore hold any character.
_SERVERS = re.compile(r"((?:\w+://){0,2})(?:(.*)@)?([^?]*)\??(.*)", re.DOTALL)


@dataclass(frozen=True)
class Url:
    kind: str
    # With no secret, for people.
    shown: str
    # With its password and absolute paths, for another process to parse.
    text: str = field(repr=False)
    # The scheme (http or https, by whether it has TLS), host and port of each.
    members: tuple[tuple[str, str, int], ...] = ()
    user: str = ""
    password: str = field(default="", repr=False)
    tls_files: dict[str, str] = field(default_factory=dict)
    database: int = 0

    @classmethod
    def parse(cls, text: str, default: str = "etcd") -> Self:
        """`default` is "file", or the scheme of text that has none and is not plainly a path."""
        if "://" not in text:
            is_server = _HAS_PORT_OR_LOGIN.fullmatch(text) and not os.path.exists(text)
            if text.startswith(("/", "./", "../")) or (default == "file" and not is_server):
                return cls("SQLite", os.path.abspath(text), os.path.abspath(text))
        try:
            return cls._parse_servers(text, "etcd" if default == "file" else default)
        except (KeyError, ValueError):
            # No part of the text is repeated, since any might be a password.
            raise InvalidSetting(
                "a store is a file's path, http://HOST:PORT, etcd://HOST:PORT or "
                "redis://HOST:PORT. etcd's members have commas between, USER:PASSWORD@ may come "
                "first, and ?cacert=FILE&cert=FILE&key=FILE last. MC_REDIS_DB_INDEX is a number"
            ) from None

    @classmethod
    def _parse_servers(cls, text: str, default: str) -> Self:
        groups = [_SERVERS.findall(each)[0] for each in re.split(r"[,;]\s*(?=\w+://)", text)]
        (kind,) = {_KINDS[each[0].partition(":")[0].lower() or default] for each in groups}
        (login,) = {each[1] for each in groups if each[1]} or {""}
        query = "&".join(each[3] for each in groups if each[3])
        files = {key: os.path.abspath(path) for key, path in parse_qsl(query, strict_parsing=True)}
        members, folder = [], ""
        for schemes, _, servers, _ in groups:
            secure = files or schemes.lower().endswith(("https://", "rediss://"))
            for server in re.split("[,;]", servers):
                at = urlsplit(f"//{server.strip()}")
                folder = at.path.strip("/")
                if not at.hostname or (folder and kind != "Redis"):
                    raise ValueError
                members.append(
                    ("https" if secure else "http", at.hostname, at.port or _PORTS[kind])
                )
        if files.keys() - _TLS_FILES or (kind == "Redis" and len(members) > 1):
            raise ValueError

        def variable(name: str) -> str:
            return os.environ.get(f"{_VARIABLES[kind]}_{name}", "")

        user, _, password = map(unquote, login.partition(":"))
        head = groups[0][0] or ("http://" if default == "etcd" else f"{default}://")
        rest = groups[0][2] + "".join(f",{each[0]}{each[2]}" for each in groups[1:])
        return cls(
            kind,
            head + rest,
            f"{head}{login and login + '@'}{rest}{'?' + urlencode(files) if files else ''}",
            tuple(members),
            user or variable("USERNAME"),
            password or variable("PASSWORD"),
            files,
            int(folder or variable("DB_INDEX") or 0),
        )

    def open(self, root: str, *, durable: bool = True, resident: bool = False) -> Metadata:
        """The keys under `root`, which ends in a slash. The options are those of `Sqlite`."""
        # Only the back end in use is loaded.
        try:
            if self.kind == "etcd":
                from softub._coord._metadata._etcd import Etcd

                return Etcd(self, root)
            if self.kind == "Redis":
                from softub._coord._metadata._redis import Redis

                return Redis(self, root)
        except ImportError as error:
            advice = f"pip install 'softub[{self.kind.lower()}]'"
            raise StoreError(f"a store in {self.kind} needs {error.name}; {advice}") from None
        from softub._coord._metadata._sqlite import Sqlite

        return Sqlite(self.text, root, durable=durable, resident=resident)


# A new store at each `open`, for virtual time.
IN_MEMORY = Url("SQLite", ":memory:", ":memory:")
