"""The options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Annotated, Any, Literal

from typer import Option, Typer

from softub._core import Settings
from softub.cli._failure import BadUsage
from softub.cli._passwords import restore_password

_Command = Callable[..., None]

Path = Literal["auto", "direct", "wire"]


JsonOption = Annotated[bool, Option("--json", help="Print one JSON object instead.")]
KeyOption = Annotated[
    str | None, Option("--key", metavar="FILE", help="The fabric key, from `softub keygen`.")
]
TrustedOption = Annotated[
    bool | None,
    Option("--trusted", help="With no key, let in other users and hosts, who can forge packets."),
]
DevicesOption = Annotated[
    str | None,
    Option(metavar="NAMES", help="The devices to list, with commas between.  [default: udma0]"),
]
FabricOption = Annotated[
    str | None,
    Option(metavar="NAME", help="A managed fabric on this host.  [default with --node: default]"),
]
NodeOption = Annotated[
    str | None, Option(metavar="HOST", help="The host of a managed fabric to be on.")
]
NameOption = Annotated[
    str | None, Option("--name", metavar="NAME", help="Its endpoint's name, which keeps its EID.")
]
PoolOption = Annotated[
    str | None, Option("--pool", metavar="NAME", help="The pool's name.  [default: default]")
]
StoreOption = Annotated[
    str | None,
    Option(
        metavar="URL|FILE",
        callback=restore_password,
        help="Its directory's etcd, Redis or SQLite file.  [default: the fabric's, or this host's]",
    ),
]
PidsOption = Annotated[
    list[int] | None,
    Option("--pid", metavar="PID", min=1, help="Only this process's devices. It can be repeated."),
]
WatchedFabricOption = Annotated[
    str | None, Option("--fabric", metavar="NAME", help="Only this managed fabric and its devices.")
]


def _checked_interval(seconds: float) -> float:
    if not 0.05 <= seconds <= 3600:
        raise BadUsage(f"--interval must be from 0.05 to 3600 seconds, got {seconds:g}")
    return seconds


IntervalOption = Annotated[
    float,
    Option(
        metavar="SECONDS", callback=_checked_interval, help="The time over which rates are taken."
    ),
]

# By the field of Settings that each one sets.
DEVICE_OPTIONS = {
    "path": Annotated[Path | None, Option(help="The path to insist on.  [default: auto]")],
    "address": Annotated[
        str | None,
        Option(
            metavar="HOST[:PORT]",
            help="The device's IP address.  [default: loopback]",
        ),
    ],
    "key": KeyOption,
    "trusted": TrustedOption,
    "faults": Annotated[
        str | None, Option(metavar="SPEC", help="Faults on the wire, as in loss=0.01,seed=1.")
    ],
    "timeout": Annotated[
        float | None,
        Option(
            metavar="SECONDS",
            help="The silence after which a peer is given up.  [default: 300; for perf, 15]",
        ),
    ],
    "fabric": FabricOption,
    "node": NodeOption,
    "name": NameOption,
    "partition": Annotated[
        str | None, Option(metavar="NAME", help="Its partition of that fabric.  [default: default]")
    ],
}


def command_group(text: str | None = None, **options: Any) -> Typer:
    return Typer(
        help=text,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
        **options,
    )


def grouped(
    argument: str, make: Callable[..., AbstractContextManager[object]], /, **options: object
) -> Callable[[_Command], _Command]:
    """Offer `options` in place of `argument`, as in `with make(**their values) as argument`.

    Typer takes options only from a signature, so it has no way of its own to share several.
    """

    def decorate(command: _Command) -> _Command:
        @functools.wraps(command)
        def expanded(**given: object) -> None:
            with make(**{name: given.pop(name) for name in options}) as group:
                command(**given, **{argument: group})

        kind = inspect.Parameter.KEYWORD_ONLY
        parameters = []
        for own in inspect.signature(command).parameters.values():
            if own.name == argument:
                parameters += [
                    inspect.Parameter(name, kind, default=None, annotation=option)
                    for name, option in options.items()
                ]
            else:
                parameters.append(own.replace(kind=kind))
        vars(expanded)["__signature__"] = inspect.Signature(parameters)
        expanded.__annotations__ = {each.name: each.annotation for each in parameters}
        return expanded

    return decorate


def device_options(*names: str, **others: object) -> Callable[[_Command], _Command]:
    """For a command that takes `settings`: those of DEVICE_OPTIONS that are named, or all."""
    chosen = {name: DEVICE_OPTIONS[name] for name in names or DEVICE_OPTIONS}
    return grouped("settings", lambda **given: nullcontext(Settings(**given)), **chosen, **others)
