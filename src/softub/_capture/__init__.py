"""Capture files, the ports that go into them, and the Wireshark dissector that reads them."""

from typing import TYPE_CHECKING

from softub._base import lazy_exports

if TYPE_CHECKING:
    from softub._capture._file import DISSECTOR, capture_totals, create_capture, limits_text
    from softub._capture._ports import choose_ports, record_if_asked, record_ports
    from softub._capture._sort import sort_capture
else:
    __getattr__, __dir__ = lazy_exports(__name__)
