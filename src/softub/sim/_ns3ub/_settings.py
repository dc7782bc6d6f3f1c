"""From a case's attributes to Settings and a Model, with a warning for what those cannot say."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from softub._base import InvalidScenario
from softub._topology import VIRTUAL_LANES, Settings
from softub.sim._model import NS3_UB, Credits, FrameSizes, Model
from softub.sim._ns3ub._keys import Attributes

_CHANNEL = "UbTransportChannel::"
_FLOW_CONTROL = "UbSwitch::FlowControl"
_RESERVE = "UbQueueManager::ReservePerQueueBytes"
_CREDITS: dict[str, Literal["credits", "shared"]] = {"CBFC": "credits", "CBFC_SHARED": "shared"}

# The beginnings of keys that are not modelled, by when they matter.
_ALWAYS = (
    "UbEgressQueue::",
    "UbJetty::",
    "UbQueueManager::SharedPoolBytes",
    "UbQueueManager::HeadroomPerPortBytes",
    f"{_CHANNEL}DefaultMaxWqeSegNum",
    f"{_CHANNEL}TpOooThreshold",
    "TpConnectionManager::",
    "UB_VL_NUM",
    "UB_PRIORITY_NUM",
)
_WITH_RETRANSMISSION = (
    f"{_CHANNEL}RetransTimeoutMode",
    f"{_CHANNEL}MaxRetransAttempts",
    f"{_CHANNEL}RetransExponentFactor",
    f"{_CHANNEL}SelectiveAckBitmapBits",
    f"{_CHANNEL}EnableSelectiveMarkPsn",
)
_WITH_DYNAMIC_PFC = tuple(f"UbQueueManager::{key}" for key in ("Alpha", "Dynamic", "Paper"))
_WITH_CONGESTION = {
    "none": (),
    "caqm": ("UbCaqm::", "UbHostCaqm::", "UbSwitchCaqm::"),
    "dcqcn": ("UbHostDcqcn::", "UbSwitchDcqcn::"),
}


def settings_of(given: Attributes) -> Settings:
    adaptive = given["UbRoutingProcess::RoutingAlgorithm"] == "ADAPTIVE"
    return Settings(
        layers=1,
        balancing="adaptive" if adaptive else "flow",
        paths="shortest" if given[f"{_CHANNEL}UseShortestPaths"] else "all",
        flow_control=_CREDITS.get(given[_FLOW_CONTROL], "none"),
        congestion=_congestion(given),
        scheduler="dwrr" if given["UbSwitch::VlScheduler"] == "DWRR" else "priority",
        allocation_time=given["UbSwitchAllocator::AllocationTime"],
        buffer=given[_RESERVE],
    )


def model_of(given: Attributes) -> Model:
    quanta, quantum = given["UbDwrrAllocator::VlQuantums"], given["UbDwrrAllocator::DefaultQuantum"]
    model = replace(
        NS3_UB,
        frame_sizes=FrameSizes(load_payload=given["UbLdstThread::LoadRequestSize"]),
        credits=Credits(
            cell_size=given["UbPort::CbfcFlitLenByte"] * given["UbPort::CbfcFlitsPerCell"],
            initial=given["UbPort::CbfcInitCreditCell"],
            shared=given["UbPort::CbfcSharedInitCreditCell"],
            data_grain=given["UbPort::CbfcRetCellGrainDataPacket"],
            control_grain=given["UbPort::CbfcRetCellGrainControlPacket"],
            threshold=given["UbPort::CbfcCtrlCrdRtrThldCell"],
        ),
        pfc=_pfc(given),
        interframe_gap=given["UbPort::UbInterframeGap"],
        quanta=tuple(quanta.get(lane, quantum) for lane in range(VIRTUAL_LANES)),
        spray=given[f"{_CHANNEL}UsePacketSpray"],
        memory_spray=given["UbLdstApi::UsePacketSpray"],
        memory_detours=not given["UbLdstApi::UseShortestPaths"],
        max_in_flight=given[f"{_CHANNEL}DefaultMaxInflightPacketSize"],
        store_size=_request_size(given["UbLdstThread::StoreRequestSize"]),
        load_size=_request_size(given["UbLdstThread::LoadResponseSize"]),
        stores_outstanding=given["UbLdstThread::StoreOutstanding"],
        loads_outstanding=given["UbLdstThread::LoadOutstanding"],
    )
    if not given[f"{_CHANNEL}EnableRetrans"]:
        return model
    go_back_n = given[f"{_CHANNEL}RetransmissionMode"] == "GBN"
    return replace(
        model,
        retransmission="go_back_n" if go_back_n else "selective",
        fast_retransmit=given[f"{_CHANNEL}EnableFastRetrans"],
        retransmit_after=given[f"{_CHANNEL}BaseRTO"],
    )


def not_modelled(given: Attributes) -> Iterator[str]:
    keys = _ALWAYS + _WITH_CONGESTION[_congestion(given)]
    if given[f"{_CHANNEL}EnableRetrans"]:
        keys += _WITH_RETRANSMISSION
    if given[_FLOW_CONTROL].startswith("PFC_DYNAMIC"):
        keys += _WITH_DYNAMIC_PFC
        yield (
            f"{given.changed[_FLOW_CONTROL]}: {given[_FLOW_CONTROL]} is not modelled; "
            "it runs as PFC_FIXED, with PfcUpThld and PfcLowThld"
        )
    if _congestion(given) == "dcqcn":
        yield (
            f"{given.changed['UB_CC_ALGO']}: DCQCN's LineRate and InitialRate are not modelled; "
            "it starts at the link's rate, and its times and steps scale with that rate"
        )
    cell = given["UbPort::CbfcFlitLenByte"] * given["UbPort::CbfcFlitsPerCell"]
    credit, room = cell * given["UbPort::CbfcInitCreditCell"], given[_RESERVE]
    if given[_FLOW_CONTROL] in _CREDITS and credit > room:
        yield (
            f"a lane's credit ({credit:,} bytes) is more than ReservePerQueueBytes ({room:,}); "
            "a queue that overflows under credits is not modelled"
        )
    for key, place in given.changed.items():
        if key.startswith(keys):
            yield f"{place}: {key} is not modelled, so changing it has no effect"


def _congestion(given: Attributes) -> Literal["none", "caqm", "dcqcn"]:
    if not given["UB_CC_ENABLED"]:
        return "none"
    return "caqm" if given["UB_CC_ALGO"] == "CAQM" else "dcqcn"


def _pfc(given: Attributes) -> tuple[int, int] | None:
    if not given[_FLOW_CONTROL].startswith("PFC"):
        return None
    pause, resume = given["UbPort::PfcUpThld"], given["UbPort::PfcLowThld"]
    if resume > pause:
        place = given.changed.get("UbPort::PfcLowThld") or given.changed["UbPort::PfcUpThld"]
        raise InvalidScenario(f"{place}: PfcLowThld ({resume}) is above PfcUpThld ({pause})")
    return pause, resume


def _request_size(size: int) -> int:
    return max(64, 1 << (size - 1).bit_length())
