"""Fabric keys, and a second implementation of docs/guides/security.md on PyPI's cryptography."""

import hmac
import secrets
import socket
import zlib
from dataclasses import dataclass

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

REQUEST, CHALLENGE, PROOF, GRANT, REFUSAL = range(1, 6)
RTPH, TRUNK_HEADER = 16, 12


class KeyFile:
    """A new key, which passes for its path."""

    def __init__(self, path, cipher="aes-256-gcm", rekey="4GiB"):
        self.path, self.cipher, self.secret = path, cipher, secrets.token_bytes(32)
        self.text = (
            f"version = 1\ncipher = {cipher}\nrekey = {rekey}\nsecret = {self.secret.hex()}\n"
        )
        path.touch(0o600)
        path.write_text(self.text)

    def __fspath__(self):
        return str(self.path)

    __str__ = __fspath__

    def derive(self, purpose, salt=None, context=b""):
        info = f"softub 1 {self.cipher} {purpose}".encode() + context
        return HKDF(hashes.SHA256(), 32, salt, info).derive(self.secret)

    def message(self, source, destination, kind, nonce, answer=bytes(16), cip_id=0):
        """One of a key exchange, between two (host, port)."""
        body = bytes([0x7F, 1, kind, 0]) + nonce + answer + cip_id.to_bytes(4)
        ends = b"".join(socket.inet_aton(h) + p.to_bytes(2) for h, p in (source, destination))
        return with_crc(body + hmac.digest(self.derive("exchange"), ends + body, "sha256"))

    def packet_key(self, grant, from_initiator, channel, epoch):
        context = bytes([0 if from_initiator else 1]) + channel.to_bytes(4) + epoch.to_bytes(4)
        return self.derive("packets", grant[4:36], context)

    def decrypt(self, packet, grant, from_initiator):
        key = self.packet_key(grant, from_initiator, packet.channel, packet.epoch)
        algorithm = algorithms.SM4(key[:16]) if self.cipher == "sm4-gcm" else algorithms.AES(key)
        split = packet.clear + 16
        mode = modes.GCM(packet.iv, packet.bytes[-12:], min_tag_length=12)
        decryptor = Cipher(algorithm, mode).decryptor()
        decryptor.authenticate_additional_data(packet.bytes[:split])
        return decryptor.update(packet.bytes[split:-12]) + decryptor.finalize()


@dataclass
class Sealed:
    bytes: bytes
    clear: int = RTPH

    def __post_init__(self):
        ciph = self.bytes[self.clear : self.clear + 16]
        self.cip_id, self.iv, self.sn = ciph[:4], ciph[4:], int.from_bytes(ciph[8:])
        self.nlp, self.epoch = divmod(int.from_bytes(ciph[4:8]), 1 << 28)
        self.channel = int.from_bytes(self.bytes[2:5] if self.clear == RTPH else self.bytes[4:8])


def with_crc(body):
    return body + zlib.crc32(body).to_bytes(4)


def kind_of(datagram):
    """None unless it belongs to a key exchange."""
    return datagram[2] if datagram[0] == 0x7F else None
