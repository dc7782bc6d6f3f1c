"""`softub demo`."""

from softub.cli._options import JsonOption


def demo(as_json: JsonOption = False) -> None:
    """Lend memory between two processes, and check every byte."""
    from softub.cli._walkthrough import _report

    _report.show(as_json)
