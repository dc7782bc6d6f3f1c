"""The control plane: metadata, calls between processes, and daemons."""

from typing import TYPE_CHECKING

from softub._base import lazy_exports

if TYPE_CHECKING:
    from softub._coord import _keeper as keepers
    from softub._coord._child import Child
    from softub._coord._connection import (
        Connection,
        Disconnected,
        Gone,
        answer_timeout,
        in_background,
    )
    from softub._coord._envelope import Envelope, Message, checked, error_in, failure
    from softub._coord._jetty import FRESH, JettyServer, Undelivered, call_over_jetty
    from softub._coord._keeper_service import MAX_CLIENTS, Service, StopSignals, serve
    from softub._coord._log import (
        log_file,
        logged,
        logging_to_stderr,
        make_private_folder,
        start_logging,
    )
    from softub._coord._metadata._http import HttpStore
    from softub._coord._metadata._interface import (
        REVISION,
        Changes,
        Expected,
        Metadata,
        StartsWith,
        StoreDown,
        StoreError,
        StoreLocked,
        StoreSilent,
        Values,
        keep_trying,
        wrong_format,
    )
    from softub._coord._metadata._sqlite import LOCAL_FABRIC
    from softub._coord._metadata._url import IN_MEMORY, Url
    from softub._coord._parent import CHILD, parent
    from softub._coord._tcp import Location, RangeServer, TcpConnection, Unreachable, call_over_tcp
    from softub._coord._unix import PacketConnection as Client
    from softub._coord._unix import find_daemon, is_same_user, listen
else:
    __getattr__, __dir__ = lazy_exports(__name__)
