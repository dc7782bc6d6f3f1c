"""The results of a simulation, as users get them."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from softub._base import Error, public
from softub.sim import _csv
from softub.sim._bottleneck import bottleneck
from softub.sim._limits import read_within_limit
from softub.sim._result import Result

# The command needs neither, and making them would add to its start-up.
if TYPE_CHECKING:
    from softub.sim._rows import PortResult, TaskResult

SUMMARY_VERSION = 1
# The type of each key that readers of a summary rely on, as a format that only that type takes.
_SUMMARY_KEYS = {
    **dict.fromkeys(("name", "mode", "bottleneck"), "s"),
    **dict.fromkeys(("tasks", "payload_bytes", "packet_hops"), "d"),
    **{f"{key}_us": "f" for key in ("makespan", "task_mean", "task_p50", "task_p99", "task_max")},
}
_MICROSECOND = 1e6


@public("softub.sim")
class Results:
    """What `softub.sim.run` found. Only that makes one."""

    def __init__(self, result: Result) -> None:
        self._result = result

    def __repr__(self) -> str:
        scenario = self._result.scenario
        return f"<Results of {scenario.name!r}: {len(scenario.tasks)} tasks, {self.makespan_us} us>"

    @property
    def makespan_us(self) -> float:
        """When the last task completed."""
        return max(self._result.completions, default=0) / _MICROSECOND

    @property
    def warnings(self) -> list[str]:
        """What was asked for and is not modelled."""
        return list(self._result.scenario.warnings)

    @cached_property
    def tasks(self) -> list["TaskResult"]:
        """In the order of their ids."""
        from softub.sim._rows import TaskResult

        result = self._result
        nodes = result.scenario.topology.nodes
        return [
            TaskResult(
                id=task.id,
                source=nodes[task.source].name,
                destination=nodes[task.destination].name,
                size=task.size,
                op=task.op,
                phase=task.phase,
                label=task.label,
                start_us=start / _MICROSECOND,
                completion_us=completion / _MICROSECOND,
            )
            for task, start, completion in zip(
                result.scenario.tasks, result.starts, result.completions, strict=True
            )
        ]

    @cached_property
    def ports(self) -> list["PortResult"]:
        """The ports that sent anything."""
        from softub.sim._rows import PortResult

        nodes = self._result.scenario.topology.nodes
        return [
            PortResult(
                node=nodes[sent.node].name,
                port=sent.port,
                bytes=sent.bytes,
                frames=sent.frames,
                first_us=sent.first / _MICROSECOND,
                last_us=sent.last / _MICROSECOND,
                stalled_us=sent.stalled / _MICROSECOND,
                peak_queue_bytes=sent.peak_queue,
            )
            for sent in self._result.traffic
        ]

    @cached_property
    def summary(self) -> dict[str, Any]:
        """What summary.json holds."""
        result, scenario = self._result, self._result.scenario
        return {
            "version": SUMMARY_VERSION,
            "name": scenario.name,
            "topology": scenario.topology.name,
            "mode": scenario.mode,
            "seed": scenario.seed,
            "nodes": len(scenario.topology.nodes),
            "links": len(scenario.topology.links),
            "tasks": len(scenario.tasks),
            "payload_bytes": sum(task.size for task in scenario.tasks),
            "makespan_us": self.makespan_us,
            **_task_times(result),
            "packet_hops": result.packet_hops,
            "bottleneck": bottleneck(result),
            "warnings": self.warnings,
            "notes": list(scenario.topology.notes),
            "counters": result.counters,
        }

    def save(
        self, folder: str | os.PathLike[str], *, report: bool = True, trace: bool = False
    ) -> list[Path]:
        """Write the tables and the summary, with report.html and trace.json if asked.

        Returns the files. Earlier ones are replaced only once all of these are written.
        """
        writers: dict[str, Callable[[Result, Path], object]] = {
            "task_statistics.csv": _csv.write_tasks,
            "throughput.csv": _csv.write_ports,
        }
        if report:
            from softub.sim._reports import write_report

            writers["report.html"] = write_report
        if trace:
            from softub.sim._perfetto import write_trace

            writers["trace.json"] = write_trace
        text = json.dumps(self.summary, indent=2) + "\n"
        writers["summary.json"] = lambda _, path: path.write_text(text, encoding="ascii")

        os.makedirs(folder, exist_ok=True)
        drafts = {name: Path(folder, f".{name}.{os.getpid()}") for name in writers}
        try:
            for name, write in writers.items():
                write(self._result, drafts[name])
            return [draft.replace(Path(folder, name)) for name, draft in drafts.items()]
        finally:
            for draft in drafts.values():
                with suppress(OSError):
                    draft.unlink()


def _task_times(result: Result) -> dict[str, float]:
    """Statistics of the transfers' durations. Percentiles are by nearest rank."""
    timed = zip(result.scenario.tasks, result.starts, result.completions, strict=True)
    times = sorted([end - start for task, start, end in timed if task.op != "compute"]) or [0]
    found = {
        "task_mean_us": round(sum(times) / len(times)),
        "task_p50_us": times[(len(times) - 1) // 2],
        "task_p99_us": times[(99 * len(times) - 1) // 100],
        "task_max_us": times[-1],
    }
    return {key: time / _MICROSECOND for key, time in found.items()}


def read_summary(folder: Path) -> dict[str, Any]:
    path = folder / "summary.json"
    if not path.is_file():
        raise Error(f"{folder} has no summary.json; give a folder that `softub sim run` wrote")
    text = read_within_limit(path)
    try:
        summary: dict[str, Any] = json.loads(text)
        if (version := summary["version"]) > SUMMARY_VERSION:
            raise Error(f"{path} has version {version}; upgrade softub to read it")
        for key, spec in _SUMMARY_KEYS.items():
            format(summary[key], spec)
        "".join(summary["warnings"])
    except (ValueError, TypeError, KeyError, RecursionError):
        raise Error(f"{path} is damaged, or not from softub; run the scenario again") from None
    return summary
