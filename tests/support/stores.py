"""A real metadata store of each kind, and certificates for them."""

import shutil
import socket
import subprocess
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from ipaddress import IPv4Address
from urllib.parse import quote

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from support.etcd import Etcd, free_ports
from support.http_metadata import HttpServer
from support.processes import wait_until

# Every spelling of it has "sesame".
PASSWORD = "sesame@:/,?%"


class Certificates:
    """A CA, and one certificate from it that serves both 127.0.0.1 and its clients."""

    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        self.ca, self.cert, self.key = (folder / f"{name}.pem" for name in ("ca", "cert", "key"))
        self.query = f"?cacert={self.ca}&cert={self.cert}&key={self.key}"
        ca_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
        pem, now = serialization.Encoding.PEM, datetime.now(UTC)

        def issue(name, holder, *extensions):
            builder = x509.CertificateBuilder(
                # No common name, which etcd's gateway refuses once it has users.
                x509.Name.from_rfc4514_string("O=ca"),
                x509.Name.from_rfc4514_string(f"O={name}"),
                holder.public_key(),
                x509.random_serial_number(),
                now - timedelta(days=1),
                now + timedelta(days=1),
            )
            for extension in (
                x509.SubjectKeyIdentifier.from_public_key(holder.public_key()),
                x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()),
                *extensions,
            ):
                is_critical = isinstance(extension, x509.BasicConstraints)
                builder = builder.add_extension(extension, is_critical)
            return builder.sign(ca_key, hashes.SHA256()).public_bytes(pem)

        signing = x509.KeyUsage(*[False] * 5, True, *[False] * 3)
        self.ca.write_bytes(issue("ca", ca_key, x509.BasicConstraints(True, None), signing))
        loopback = x509.SubjectAlternativeName([x509.IPAddress(IPv4Address("127.0.0.1"))])
        self.cert.write_bytes(issue("softub", key, loopback))
        plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        self.key.write_bytes(key.private_bytes(pem, *plain))


@contextmanager
def redis_server(folder, *options, port_option="--port", port=None):
    if shutil.which("redis-server") is None:
        pytest.skip("needs Redis; run scripts/install-redis")
    port = port or free_ports(1)[0]
    where = ["--bind", "127.0.0.1", "--port", "0", port_option, str(port)]
    command = ["redis-server", *where, "--save", "", *map(str, options)]

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(listens)
            yield f"redis://127.0.0.1:{port}"
        finally:
            process.kill()


@contextmanager
def started(kind, folder):
    """The URL of "sqlite", "http", "etcd" or "redis". "secure-" adds TLS and a user to a store."""
    login = f"//softub:{quote(PASSWORD, safe='')}@"
    if kind == "sqlite":
        yield str(folder / "meta?data.db")
    elif kind == "http":
        with HttpServer() as server:
            yield server.url
    elif kind == "redis":
        with redis_server(folder) as url:
            yield url
    elif kind == "etcd":
        with Etcd(folder) as etcd:
            yield etcd.url.replace("http", "etcd")
    elif kind == "secure-etcd":
        files = Certificates(folder)
        with Etcd(folder, certificates=files, options=["--bcrypt-cost=4"]) as etcd:
            etcd.require_login("softub", PASSWORD)
            yield etcd.secure_url.replace("//", login) + files.query
    else:
        files = Certificates(folder)
        tls = ["--tls-ca-cert-file", files.ca, "--tls-cert-file", files.cert]
        users = ["--requirepass", "other", "--user", "softub", "on", f">{PASSWORD}", "+@all"]
        keys = ["~/softub/*", "~softub-transfer/*", "&*", "--tls-key-file", files.key]
        with redis_server(folder, *tls, *users, *keys, port_option="--tls-port") as url:
            yield f"{url.replace('redis://', f'rediss:{login}')}/3{files.query}"
