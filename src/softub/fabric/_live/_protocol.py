"""What a fabric's processes and handles have in common."""

import os

from softub._coord import Child, Envelope

FABRIC = Envelope(
    "fabric",
    version=1,
    max_request=64 << 10,
    max_answer=64 << 20,
    if_too_long="give fewer names",
    if_mismatched="run the fabric and its users with the same softub",
)


def address_of(fabric: str) -> str:
    """Devices make the same address, in native/device/fabric/fabric_driver.cpp."""
    return f"\0softub-fabric-{os.geteuid()}-{fabric}"


def start_ubfm() -> Child:
    return Child("the UBFM", f"{__package__}._ubfm_main")
