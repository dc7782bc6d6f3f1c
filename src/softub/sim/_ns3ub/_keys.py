"""The keys of network_attribute.txt: how each is read, and its default."""

import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from softub._base import RATE, TIME, InvalidScenario
from softub.sim._limits import read_within_limit
from softub.sim._ns3ub._csv_file import amount, choice, whole

_Reader = Callable[[str, str], Any]
_INT32_MAX = (1 << 31) - 1
_LINE = re.compile(r'(default|global)\s+(\S+)\s+"([^"]*)"\s*(?:#.*)?')
_FLAGS = {"TRUE": True, "FALSE": False, "1": True, "0": False, "T": True, "F": False}


_flag = partial(choice, choices=_FLAGS)
_time = partial(amount, quantity=TIME, low="0", high="10s")
_short_time = partial(amount, quantity=TIME, low="0", high="1ms")
_rate = partial(amount, quantity=RATE, low="0", high="100Tbps")


def _real(key: str, text: str) -> float:
    if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text) and math.isfinite(float(text)):
        return float(text)
    raise ValueError(f"{key} must be a number such as 0.5, not {text!r:.60}")


def _whole(low: int = 0, high: int = (1 << 64) - 1) -> _Reader:
    return lambda key, text: whole(key, text, low, high)


def _word(*words: str) -> _Reader:
    return lambda key, text: choice(key, text, {word: word for word in words})


def _quanta(key: str, text: str) -> dict[int, int]:
    pairs = [item.partition(":") for item in text.split(",") if item.strip()]
    return {
        whole(f"a lane of {key}", lane, 0, 15): whole(f"a quantum of {key}", size, 1, _INT32_MAX)
        for lane, _, size in pairs
    }


_COUNT = _whole(1, _INT32_MAX)
_FLOW_CONTROLS = ("CBFC", "NONE", "CBFC_SHARED", "PFC_FIXED", "PFC_DYNAMIC", "PFC_DYNAMIC_PAPER")

_KEYS: dict[str, tuple[_Reader, object]] = {
    "UbApp::EnableMultiPath": (_flag, False),
    "UbApp::UseShortestPaths": (_flag, True),
    "UbLink::Delay": (_time, 0),
    "UbPort::UbDataRate": (_rate, 400 * 10**9),
    "UbPort::UbInterframeGap": (_short_time, 0),
    "UbPort::CbfcFlitLenByte": (_whole(1, 255), 20),
    "UbPort::CbfcFlitsPerCell": (_whole(1, 255), 8),
    "UbPort::CbfcInitCreditCell": (_whole(0, _INT32_MAX), 6553),
    "UbPort::CbfcRetCellGrainDataPacket": (_whole(1, 255), 4),
    "UbPort::CbfcRetCellGrainControlPacket": (_whole(1, 255), 32),
    "UbPort::CbfcCtrlCrdRtrThldCell": (_whole(0, _INT32_MAX), 1024),
    "UbPort::CbfcSharedInitCreditCell": (_whole(0, _INT32_MAX), 4096),
    "UbPort::PfcUpThld": (_whole(0, _INT32_MAX), 819200),
    "UbPort::PfcLowThld": (_whole(0, _INT32_MAX), 655360),
    "UbEgressQueue::MaxEgressBytes": (_whole(), 524288),
    "UbSwitch::FlowControl": (_word(*_FLOW_CONTROLS), "CBFC"),
    "UbSwitch::VlScheduler": (_word("SP", "DWRR"), "SP"),
    "UbSwitchAllocator::AllocationTime": (_short_time, 10_000),
    "UbDwrrAllocator::DefaultQuantum": (_COUNT, 1500),
    "UbDwrrAllocator::VlQuantums": (_quanta, {}),
    "UbRoutingProcess::RoutingAlgorithm": (_word("HASH", "ADAPTIVE"), "HASH"),
    "UbQueueManager::ReservePerQueueBytes": (_whole(0, (1 << 32) - 1), 1048576),
    "UbQueueManager::SharedPoolBytes": (_whole(), 0),
    "UbQueueManager::HeadroomPerPortBytes": (_whole(), 0),
    "UbQueueManager::AlphaShift": (_whole(), 1),
    "UbQueueManager::DynamicPfcResumeGapBytes": (_whole(), 4096),
    "UbQueueManager::PaperDynamicPfcBeta": (_real, 8),
    "UbJetty::JettyOooAckThreshold": (_whole(), 2048),
    "UbJetty::UbInflightMax": (_whole(), 10000),
    "UbTransportChannel::UsePacketSpray": (_flag, False),
    "UbTransportChannel::UseShortestPaths": (_flag, True),
    "UbTransportChannel::DefaultMaxInflightPacketSize": (_COUNT, 1000),
    "UbTransportChannel::DefaultMaxWqeSegNum": (_whole(), 1000),
    "UbTransportChannel::TpOooThreshold": (_whole(), 2048),
    "UbTransportChannel::EnableRetrans": (_flag, False),
    "UbTransportChannel::RetransmissionMode": (_word("GBN", "SELECTIVE"), "GBN"),
    "UbTransportChannel::BaseRTO": (_time, 25_600_000),
    "UbTransportChannel::RetransTimeoutMode": (_word("DYNAMIC", "STATIC"), "DYNAMIC"),
    "UbTransportChannel::MaxRetransAttempts": (_whole(), 7),
    "UbTransportChannel::RetransExponentFactor": (_whole(), 1),
    "UbTransportChannel::SelectiveAckBitmapBits": (_whole(), 0),
    "UbTransportChannel::EnableFastRetrans": (_flag, False),
    "UbTransportChannel::EnableSelectiveMarkPsn": (_flag, False),
    "TpConnectionManager::RemoveUselessTp": (_flag, False),
    "UbLdstInstance::ThreadNum": (_whole(2), 48),
    "UbLdstInstance::QueuePriority": (_whole(), 1),
    "UbLdstThread::StoreRequestSize": (_whole(1, 8192), 512),
    "UbLdstThread::LoadResponseSize": (_whole(1, 8192), 512),
    "UbLdstThread::LoadRequestSize": (_whole(0, 8192), 64),
    "UbLdstThread::StoreOutstanding": (_COUNT, 64),
    "UbLdstThread::LoadOutstanding": (_COUNT, 64),
    "UbLdstApi::UsePacketSpray": (_flag, False),
    "UbLdstApi::UseShortestPaths": (_flag, True),
    **{f"UbCaqm::UbCaqm{name}": (_real, 0.5) for name in ("Alpha", "Beta", "Gamma", "Lambda")},
    "UbCaqm::UbCaqmTheta": (_real, 10),
    "UbCaqm::UbCaqmQt": (_whole(), 40960),
    "UbCaqm::UbCaqmCcUint": (_whole(), 32),
    "UbCaqm::UbMarkProbability": (_real, 0.1),
    "UbHostCaqm::UbCaqmCwnd": (_whole(), 40960),
    "UbHostCaqm::RttEwmaGain": (_real, 0.125),
    "UbSwitchCaqm::UbCcUpdatePeriod": (_time, 500_000),
    "UbHostDcqcn::LineRate": (_rate, 100 * 10**9),
    "UbHostDcqcn::InitialRate": (_rate, 50 * 10**9),
    "UbHostDcqcn::CnpInterval": (_time, 50 * 10**6),
    "UbHostDcqcn::RateIncreaseTimer": (_time, 55 * 10**6),
    "UbHostDcqcn::AlphaUpdateInterval": (_time, 55 * 10**6),
    "UbHostDcqcn::AlphaGain": (_real, 1 / 256),
    "UbHostDcqcn::ByteCounterThreshold": (_whole(), 10485760),
    "UbHostDcqcn::RateAi": (_rate, 40 * 10**6),
    "UbHostDcqcn::HyperAiRate": (_rate, 100 * 10**6),
    "UbHostDcqcn::FastRecoveryLimit": (_whole(), 5),
    "UbSwitchDcqcn::KminBytes": (_whole(), 5120),
    "UbSwitchDcqcn::KmaxBytes": (_whole(), 204800),
    "UbSwitchDcqcn::Pmax": (_real, 0.01),
    "UbFault::UbFaultUsePacketSpray": (_flag, False),
    "UB_VL_NUM": (_whole(1, 16), 16),
    "UB_PRIORITY_NUM": (_whole(1, 16), 16),
    "UB_CC_ENABLED": (_flag, False),
    "UB_CC_ALGO": (_word("CAQM", "DCQCN"), "CAQM"),
    "UB_FAULT_ENABLE": (_flag, False),
}
_OLD_NAMES = {
    "UbTransportChannel::InitialRTO": "UbTransportChannel::BaseRTO",
    "UbTransportChannel::EnableFastSelectiveRetrans": "UbTransportChannel::EnableFastRetrans",
}
# These choose which logs ns-3-UB writes.
_OUTPUT_ONLY = re.compile(
    r"UB_((TASK|PACKET|PORT|PARSE|QUEUE|FLOW_CONTROL|CONGESTION_CONTROL)_)?TRACE_ENABLE"
    r"|UB_(RECORD_PKT_TRACE|PYTHON_SCRIPT_PATH|QUEUE_SAMPLE_INTERVAL_NS|TP_DEBUG_\w+)"
)


class Attributes(dict[str, Any]):
    """Every key's value. `changed` has the file and line of each that is not at its default."""

    def __init__(self, path: Path, changes: Mapping[str, object], warnings: list[str]) -> None:
        super().__init__({key: default for key, (_, default) in _KEYS.items()})
        places: dict[str, str] = {}
        for number, line in enumerate(read_within_limit(path).split("\n"), 1):
            if not (line := line.strip()) or line.startswith("#"):
                continue
            try:
                key, text = _split(line)
                if key in _KEYS:
                    self[key] = _KEYS[key][0](key, text)
                    places[key] = f"{path.name}:{number}"
                elif not _OUTPUT_ONLY.fullmatch(key):
                    # ns-3-UB runs with a global that it does not know, so cases may have one.
                    warnings.append(f"{path.name}:{number}: the global {key!r:.60} is not known")
            except ValueError as error:
                raise InvalidScenario(f"{path}:{number}: {error}") from None
        for name, value in changes.items():
            try:
                key = name if name in _KEYS else _attribute(name)
                self[key], places[key] = _KEYS[key][0](key, str(value)), "as set"
            except ValueError as error:
                raise InvalidScenario(f"cannot set {name} in {path.parent}: {error}") from None
        self.changed = {key: at for key, at in places.items() if self[key] != _KEYS[key][1]}


def _split(line: str) -> tuple[str, str]:
    if not (match := _LINE.fullmatch(line)):
        raise ValueError(
            'expected default ns3::Class::Key "value" or global NAME "value", with straight '
            f"quotes, and found {line!a:.120}"
        )
    kind, key, text = match.groups()
    return _attribute(key) if kind == "default" else key, text.strip()


def _attribute(written: str) -> str:
    key = written.removeprefix("ns3::")
    key = _OLD_NAMES.get(key, key)
    if key not in _KEYS or "::" not in key:
        from softub._topology import unknown

        known = [name for name in _KEYS if "::" in name]
        beside = [name for name in known if name.split("::")[0] == key.split("::")[0]]
        raise ValueError(unknown("attribute", key, beside or known))
    return key
