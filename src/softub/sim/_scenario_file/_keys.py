"""The keys of a scenario file, with the range of each."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from softub._base import SIZE, TIME
from softub._topology import VIRTUAL_LANES, ErrorRate, Rate, Section, SettingsSection, amount, whole
from softub.sim._limits import MAX_DELAY, MAX_ID, MAX_SEED, MAX_TASK_SIZE
from softub.sim._scenario import Operation
from softub.sim._workload._keys import Workload

VERSION = 1
_MAX_TEXT = 200


def _check_text(text: str) -> str:
    if len(text) > _MAX_TEXT or not text.isprintable():
        raise ValueError(f"must be one line of at most {_MAX_TEXT} characters")
    return text


def _check_quanta(quanta: tuple[int, ...]) -> tuple[int, ...]:
    if not 1 <= len(quanta) <= VIRTUAL_LANES:
        raise ValueError(f"must have 1 to {VIRTUAL_LANES} entries, not {len(quanta)}")
    return quanta + quanta[-1:] * (VIRTUAL_LANES - len(quanta))


_Text = Annotated[str, AfterValidator(_check_text)]
_Time = Annotated[int, amount(TIME, "0", MAX_DELAY)]
_Bytes = Annotated[int, amount(SIZE, "1B", "1GiB")]
_Phase = Annotated[int, whole(0, MAX_ID)]
_Header = Annotated[int, whole(1, 1024)]
_Cells = Annotated[int, whole(0, 1 << 30)]
_Grain = Annotated[int, whole(1, 255)]
_Window = Annotated[int, whole(1, 1 << 20)]
_Request = Annotated[int, amount(SIZE, "64B", "8KiB")]


class FrameSizesSection(Section):
    data: _Header | None = None
    taack: _Header | None = None
    tpack: _Header | None = None
    memory_request: _Header | None = None
    memory_response: _Header | None = None
    load_payload: Annotated[int, whole(0, 8192)] | None = None


class CreditsSection(Section):
    cell_size: Annotated[int, whole(1, 65535)] | None = None
    initial: _Cells | None = None
    shared: _Cells | None = None
    data_grain: _Grain | None = None
    control_grain: _Grain | None = None
    threshold: _Cells | None = None


class PfcSection(Section):
    pause: _Bytes
    resume: _Bytes

    @model_validator(mode="after")
    def _resumes_below_the_pause(self) -> Self:
        if self.resume > self.pause:
            raise ValueError(f"resume ({self.resume}) must not be above pause ({self.pause})")
        return self


class ModelSection(Section):
    """What is left out comes from the profile."""

    frame_sizes: FrameSizesSection = Field(default_factory=FrameSizesSection)
    credits: CreditsSection = Field(default_factory=CreditsSection)
    pfc: PfcSection = Field(default_factory=PfcSection.model_construct)
    interframe_gap: Annotated[int, amount(TIME, "0", "1ms")] | None = None
    turns: Literal["source", "port"] | None = None
    quanta: Annotated[tuple[_Bytes, ...], AfterValidator(_check_quanta)] | None = None
    hash: Literal["softub", "murmur3"] | None = None
    spray: bool | None = None
    memory_spray: bool | None = None
    memory_detours: bool | None = None
    ack_every: Annotated[int, whole(1, 1024)] | None = None
    segments_held: Annotated[int, whole(1, 64)] | None = None
    max_in_flight: _Window | None = None
    retransmission: Literal["selective", "go_back_n", "none"] | None = None
    fast_retransmit: bool | None = None
    retransmit_after: Annotated[int, amount(TIME, "1ns", "10s")] | None = None
    last_byte_last: bool | None = None
    aggregate_taacks: bool | None = None
    store_size: _Request | None = None
    load_size: _Request | None = None
    stores_outstanding: _Window | None = None
    loads_outstanding: _Window | None = None


class WorkloadSection(Workload):
    name: _Text | None = None
    # The names of earlier workloads, and the wait after them.
    after: tuple[str, ...] = ()
    delay: _Time = 0


class TaskSection(Section):
    source: str
    destination: str | None = None
    size: Annotated[int, amount(SIZE, "0", SIZE.write(MAX_TASK_SIZE))] | None = None
    op: Operation = "write"
    priority: Annotated[int, whole(0, 15)] = 0
    delay: _Time = 0
    phase: _Phase = 0
    after: tuple[_Phase, ...] = ()
    label: _Text = ""

    @model_validator(mode="after")
    def _moves_what_its_op_can(self) -> Self:
        if self.op == "compute":
            if self.destination is not None or self.size is not None:
                raise ValueError("a compute task has a delay, and no destination or size")
        elif self.destination is None or self.size is None:
            raise ValueError(f"a {self.op} needs a destination and a size")
        elif self.source == self.destination:
            raise ValueError(f"source and destination are both {self.source}")
        return self


def _check_ends(ends: object) -> object:
    if not isinstance(ends, list) or len(ends) != 2:
        raise ValueError(f'must be two nodes, such as ["leaf0", "spine0"], not {ends!r:.60}')
    return ends


class FaultSection(Section):
    at: _Time
    link: Annotated[tuple[str, str], BeforeValidator(_check_ends)]
    # Of the link's first node. Without it, every cable between the two changes.
    port: Annotated[int, whole(0, 1023)] | None = None
    state: Literal["down", "up"] | None = None
    rate: Rate | None = None
    error_rate: ErrorRate | None = None

    @model_validator(mode="after")
    def _makes_one_change(self) -> Self:
        if [self.state, self.rate, self.error_rate].count(None) != 2:
            raise ValueError("give exactly one of state, rate and error_rate")
        return self


class ScenarioFile(Section):
    version: Annotated[int, whole(1, VERSION)] = VERSION
    name: _Text | None = None
    topology: Any
    failed: tuple[str, ...] = ()
    mode: Literal["packet", "flow"] = "packet"
    seed: Annotated[int, whole(0, MAX_SEED)] = 0
    profile: Literal["softub", "ns-3-ub"] = "softub"
    settings: SettingsSection = Field(default_factory=SettingsSection)
    model: ModelSection = Field(default_factory=ModelSection)
    workload: WorkloadSection = Field(default_factory=WorkloadSection.model_construct)
    workloads: list[WorkloadSection] = Field(default_factory=list)
    tasks: list[TaskSection] = Field(default_factory=list)
    faults: list[FaultSection] = Field(default_factory=list)
