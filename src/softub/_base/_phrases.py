"""Amounts rounded for reading."""


def scaled(amount: float, step: int, units: tuple[str, ...]) -> str:
    power = 0
    while amount >= step - 0.5 and power < len(units) - 1:
        amount /= step
        power += 1
    digits = f"{amount:,.0f}" if amount >= 999.5 else f"{amount:.3g}"
    return f"{digits} {units[power]}"


def duration(picoseconds: float) -> str:
    return scaled(picoseconds, 1000, ("ps", "ns", "\N{MICRO SIGN}s", "ms", "s"))


def size(nbytes: float) -> str:
    return scaled(nbytes, 1024, ("B", "KiB", "MiB", "GiB", "TiB", "PiB"))


def rate(bits_per_second: float) -> str:
    return scaled(bits_per_second, 1000, ("bps", "kbps", "Mbps", "Gbps", "Tbps", "Pbps"))


def percent(share: float) -> str:
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"
