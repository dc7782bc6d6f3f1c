"""Addresses as text. An IPv6 host has brackets where a port follows it."""

from ipaddress import ip_address


def split_address(text: str) -> tuple[str, str]:
    """The host, with no brackets, and whatever follows its colon."""
    text = text.strip()
    if text.startswith("[") and "]" in text:
        host, _, rest = text[1:].partition("]")
        return host, rest.removeprefix(":")
    if text.count(":") > 1 and is_ip_address(text):
        return text, ""
    host, _, rest = text.partition(":")
    return host, rest


def join_address(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def without_port(text: str) -> str:
    """A range stays, since it has room for another device."""
    host, rest = split_address(text)
    return text.strip() if "-" in rest else host


def is_ip_address(host: str) -> bool:
    try:
        ip_address(host)
    except ValueError:
        return False
    return True


def is_loopback(host: str) -> bool:
    return is_ip_address(host) and ip_address(host).is_loopback
