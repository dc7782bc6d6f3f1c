"""Looking at running devices and fabrics: status, metrics, a page of load, and the doctor."""

from typing import TYPE_CHECKING

from softub._base import lazy_exports

if TYPE_CHECKING:
    from softub._observe._doctor._diagnosis import diagnose
    from softub._observe._metrics import metrics_server, metrics_text
    from softub._observe._page import fabric_page
    from softub._observe._pools import PoolWatcher
    from softub._observe._status import Watcher, port_name, stalled
    from softub._observe._stores import described_stores
else:
    __getattr__, __dir__ = lazy_exports(__name__)
