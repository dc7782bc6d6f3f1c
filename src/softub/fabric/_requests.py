"""What may be asked of the UBFM. Requests and replies are JSON objects.

| "op"     | Other keys                                  | Reply                  |
| attach   | node (a name), entity, name, partition      | eid, cna, partition    |
| attach   | for a NIC also: ip (a list), npi (as text)  |                        |
| allow    | name, patterns (a list, or null for all)    |                        |
| publish  | eid, label, ticket, to (a list)             |                        |
| withdraw | eid, label                                  |                        |
| fetch    | eid, label                                  | ticket                 |
| settle   |                                             |                        |
| describe |                                             | see _description.py    |

A refusal is a failure of the envelope. Requests to publish and replies to fetch hold a TokenValue:
never log them. With a "slot", the ticket goes in-band, through that slot of the asker's Entity.
"""

from collections.abc import Mapping
from typing import Any

from softub._base import (
    AccessDenied,
    Closed,
    InvalidSetting,
    InvalidTicket,
    KeyMismatch,
    LimitReached,
    PathUnavailable,
    Timeout,
)

Request = Mapping[str, Any]
Reply = dict[str, Any]

# What is the asker's problem. Any other error, such as the store's, ends the UBFM.
REFUSALS = (
    AccessDenied,
    Closed,
    InvalidSetting,
    InvalidTicket,
    KeyMismatch,
    LimitReached,
    PathUnavailable,
)


def no_answer(operation: str) -> Timeout:
    return Timeout(
        f"{operation}: the fabric's manager did not answer in time; "
        "wait longer, or check that one is running"
    )
