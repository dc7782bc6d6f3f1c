"""Holds our URMA headers against the ABI recorded from UMDK's."""

import json
import platform
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).resolve().parents[3]
INCLUDE = ROOT / "native/abi/include"
ABI_JSON = ROOT.parent / "shared/abi/urma-abi.json"
HEADERS = sorted(path.name for path in INCLUDE.glob("*.h"))

COMPILERS = {"c": ["cc", "-std=gnu11"], "c++": ["c++", "-std=c++11"]}
APPLICATION_HEADERS = {"urma_api.h", "urma_perf.h", "urma_types.h"}
# The JSON gives no header for enums and macros.
PROVIDER_CONSTANTS = {"urma_field_target_t", "URMA_SYSFS_DEV_FLAG_DRIVER_CREATED", "URMA_CFG_MASK"}

# The size of each `struct urma_...` that programs use most, and the offsets of its fields, in
# UMDK 26.06.0 (commit 00cc16f) on x86-64. These are checked even without the whole record.
LAYOUTS = {
    ("device", 4184): "name 0 path 64 type 4160 ops 4168 sysfs_dev 4176",
    ("context", 104): "dev 0 ops 8 dev_fd 16 async_fd 20 mutex 24 eid 64 eid_index 80 uasid 84 "
    "ref 88 aggr_mode 96",
    ("device_attr", 496): "guid 0 dev_cap 16 port_cnt 320 port_attr 324 reserved_jetty_id_min 484 "
    "reserved_jetty_id_max 488",
    ("jetty_id", 24): "eid 0 uasid 16 id 20",
    ("jfc_cfg", 32): "depth 0 flag 4 ceqn 8 jfce 16 user_ctx 24",
    ("jfs_cfg", 40): "depth 0 flag 4 trans_mode 8 priority 12 max_sge 13 max_rsge 14 "
    "max_inline_data 16 rnr_retry 20 err_timeout 21 jfc 24 user_ctx 32",
    ("jfr_cfg", 48): "id 0 depth 4 flag 8 trans_mode 12 max_sge 16 min_rnr_timer 17 jfc 24 "
    "token_value 32 user_ctx 40",
    ("jetty_cfg", 80): "id 0 flag 4 jfs_cfg 8 shared 48 jfr_cfg 48 jetty_grp 64 user_ctx 72",
    ("jetty", 344): "urma_ctx 0 jetty_id 8 remote_jetty 32 jetty_cfg 40 handle 120 "
    "event_mutex 128 event_cond 168 async_events_acked 216 urma_jetty_opt 224",
    ("rjetty", 48): "jetty_id 0 trans_mode 24 policy 28 type 32 flag 36 tp_type 40",
    ("target_jetty", 64): "urma_ctx 0 id 8 handle 32 trans_mode 40 tp 44 type 48 flag 52 "
    "policy 56 tp_type 60",
    ("ubva", 28): "eid 0 uasid 16 va 20",
    ("seg_cfg", 48): "va 0 len 8 token_id 16 token_value 24 flag 28 user_ctx 32 iova 40",
    ("seg", 48): "ubva 0 len 32 attr 40 token_id 44",
    ("target_seg", 88): "seg 0 user_ctx 48 mva 56 urma_ctx 64 token_id 72 handle 80",
    ("sge", 32): "addr 0 len 8 tseg 16 user_tseg 24",
    ("sg", 16): "sge 0 num_sge 8",
    ("rw_wr", 48): "src 0 dst 16 target_hint 32 notify_data 40",
    ("send_wr", 40): "src 0 target_hint 16 imm_data 24 tseg 32",
    ("cas_wr", 32): "dst 0 src 8 cmp_data 16 cmp_addr 16 swap_data 24 swap_addr 24",
    ("faa_wr", 24): "dst 0 src 8 operand 16 operand_addr 16",
    ("jfs_wr", 80): "opcode 0 flag 4 tjetty 8 user_ctx 16 rw 24 send 24 cas 24 faa 24 next 72",
    ("jfr_wr", 32): "src 0 user_ctx 16 next 24",
    ("cr", 80): "status 0 user_ctx 8 opcode 16 flag 20 completion_len 24 local_id 28 remote_id 32 "
    "imm_data 56 invalid_token 56 tpn 64 user_data 72",
    ("async_event", 32): "urma_ctx 0 element 8 event_type 16 priv 24",
    ("init_attr", 16): "",
    ("eid_info", 24): "",
    ("jfce", 24): "",
    ("jfc", 248): "",
    ("jfs", 256): "",
    ("jfr", 264): "",
    ("jetty_grp", 280): "",
    ("jetty_grp_cfg", 88): "",
    ("rjfr", 40): "",
    ("token_id", 40): "",
    ("ops", 800): "",
}

PRELUDE = r"""
#include <stdio.h>
#include <string.h>

#ifdef __cplusplus
#include <type_traits>
using std::atomic_ulong;
#define _Bool bool
#define SAME(a, b) (std::is_same<a, b>::value)
/* Redeclaring a function that has C++ linkage does not compile. */
#define C_LINKAGE(f) extern "C" __typeof__(f) f;
#else
#define SAME(a, b) __builtin_types_compatible_p(a, b)
#define C_LINKAGE(f)
#endif

#define MEMBER(type, field) (((type*)0)->field)

/* Clears the field in a record of ones, and sees which bits changed. */
#define BITS(type, field, measure) ({ \
  type record; memset(&record, 0xff, sizeof record); record.field = 0; \
  measure((const unsigned char*)&record, sizeof record); })

static int first_zero(const unsigned char* bytes, size_t size) {
  for (size_t i = 0; i < size * 8; ++i) if (!(bytes[i / 8] >> i % 8 & 1)) return i;
  return -1;
}

static int count_zeros(const unsigned char* bytes, size_t size) {
  int zeros = 0;
  for (size_t i = 0; i < size * 8; ++i) zeros += !(bytes[i / 8] >> i % 8 & 1);
  return zeros;
}
"""


class Fact(NamedTuple):
    label: str
    expression: str
    expected: int


on_x86_64 = pytest.mark.skipif(
    platform.machine() != "x86_64", reason="the recorded layouts are those of x86-64"
)


@pytest.fixture(scope="module")
def abi() -> dict:
    if not ABI_JSON.exists():
        pytest.skip("needs ../shared/abi/urma-abi.json beside the repository")
    return json.loads(ABI_JSON.read_text())


def compiler(language: str) -> list[str]:
    command = COMPILERS[language]
    if shutil.which(command[0]) is None:
        pytest.skip(f"needs {command[0]}")
    return [*command, "-x", language]


def records(abi: dict) -> dict:
    """Of the provider interface, programs see only the table behind `ctx->ops`."""
    return {
        name: record
        for name, record in abi["records"].items()
        if record["header"] in APPLICATION_HEADERS or name == "struct urma_ops"
    }


def functions(abi: dict) -> dict:
    urma = {n: f for n, f in abi["functions"].items() if f.get("header") in APPLICATION_HEADERS}
    imported = abi["clients"]["urma_perftest"]["imports"]
    common = {n: f for n, f in abi["liburma_common"]["functions"].items() if n in imported}
    assert (len(urma), len(common)) == (133, 9)
    return urma | common


def same_type(label: str, ours: str, theirs: str) -> Fact:
    # __typeof__ lets a type with commas in it pass as one macro argument.
    return Fact(f"type of {label}", f"SAME(__typeof__({ours}), __typeof__({theirs}))", 1)


def record_facts(name: str, record: dict) -> Iterator[Fact]:
    yield Fact(f"size of {name}", f"sizeof({name})", record["size"])
    yield Fact(f"alignment of {name}", f"__alignof__({name})", record["align"])
    for field in record["fields"]:
        label, args = f"{name}.{field['name']}", f"{name}, {field['name']}"
        if "bit_width" in field:
            yield Fact(f"first bit of {label}", f"BITS({args}, first_zero)", field["bit_offset"])
            yield Fact(f"width of {label}", f"BITS({args}, count_zeros)", field["bit_width"])
            continue
        yield Fact(f"offset of {label}", f"offsetof({args})", field["offset"])
        yield Fact(f"size of {label}", f"sizeof(MEMBER({args}))", field["size"])
        is_unnamed = re.fullmatch(r"(struct|union)(\[\d+\])?", field["type"])
        if not is_unnamed:
            yield same_type(label, f"MEMBER({args})", field["type"])


def facts(abi: dict) -> Iterator[Fact]:
    for name, record in records(abi).items():
        yield from record_facts(name, record)

    for name, enum in abi["enums"].items():
        if name not in PROVIDER_CONSTANTS:
            yield Fact(f"size of {name}", f"sizeof({name})", enum["size"])
            yield from (Fact(key, key, value) for key, value in enum["values"].items())

    for name, value in abi["macros"].items():
        if name not in PROVIDER_CONSTANTS:
            yield Fact(name, name, value)

    left_out = (abi["records"].keys() - records(abi).keys()) | PROVIDER_CONSTANTS
    for name, target in abi["typedefs"].items():
        if not {name, target} & left_out:
            yield same_type(name, name, target)

    for name, function in functions(abi).items():
        params = ", ".join(function["params"]) or "void"
        yield same_type(name, name, f"{function['ret']}({params})")


def layout_facts() -> Iterator[Fact]:
    for (short_name, size), fields in LAYOUTS.items():
        name = f"struct urma_{short_name}"
        yield Fact(f"size of {name}", f"sizeof({name})", size)
        for field, offset in re.findall(r"(\w+) (\d+)", fields):
            yield Fact(f"offset of {name}.{field}", f"offsetof({name}, {field})", int(offset))


def mismatches(abi: dict | None, include: Path, language: str, folder: Path) -> list[str]:
    """Which facts in `abi`, or else in LAYOUTS, the headers in `include` get wrong."""
    wanted = list(facts(abi) if abi else layout_facts())
    source = [
        *(f"#include <{header}>" for header in HEADERS),
        PRELUDE,
        *(f"C_LINKAGE({name})" for name in (functions(abi) if abi else ())),
        "int main(void) {",
        *(f'printf("%lld\\n", (long long)({fact.expression}));' for fact in wanted),
        "}",
    ]
    program = folder / "layout"
    command = [*compiler(language), f"-I{include}", "-", "-o", program]
    subprocess.run(command, input="\n".join(source), text=True, check=True)
    values = map(int, subprocess.check_output([program]).split())
    return [fact.label for fact, got in zip(wanted, values, strict=True) if got != fact.expected]


@on_x86_64
@pytest.mark.parametrize("language", COMPILERS)
def test_headers_have_the_main_layouts(language: str, tmp_path: Path) -> None:
    assert mismatches(None, INCLUDE, language, tmp_path) == []


def test_the_main_layouts_are_those_that_were_recorded(abi: dict) -> None:
    assert set(layout_facts()) <= set(facts(abi))


@on_x86_64
@pytest.mark.parametrize("language", COMPILERS)
def test_headers_match_the_recorded_abi(abi: dict, language: str, tmp_path: Path) -> None:
    assert mismatches(abi, INCLUDE, language, tmp_path) == []


@on_x86_64
@pytest.mark.parametrize("language", COMPILERS)
def test_each_kind_of_mistake_is_caught(abi: dict, language: str, tmp_path: Path) -> None:
    mistakes = [
        ("size of struct urma_tp", "uint32_t tpn;", "uint64_t tpn;"),
        ("alignment of struct urma_ubva", "__attribute__((packed)) urma_ubva", "urma_ubva"),
        ("offset of struct urma_cr.local_id", "uint32_t local_id;", "uint32_t gap, local_id;"),
        ("type of struct urma_context.async_fd", "int async_fd;", "float async_fd;"),
        ("width of union urma_cr_flag.bs.s_r", "s_r : 1;", "s_r : 2;"),
        ("first bit of union urma_jfs_wr_flag.bs.fence", "fence : 1;", "gap : 1, fence : 1;"),
        ("URMA_TM_UM", "URMA_TM_UM = 4", "URMA_TM_UM = 3"),
        ("URMA_FAIL", "URMA_FAIL 0x1000", "URMA_FAIL -1"),
        ("type of urma_status_t", "typedef int urma_status_t", "typedef unsigned urma_status_t"),
        ("type of urma_poll_jfc", "int urma_poll_jfc(", "long urma_poll_jfc("),
    ]
    include = shutil.copytree(INCLUDE, tmp_path / "include")
    for header in include.glob("*.h"):
        text = header.read_text()
        for _, right, wrong in mistakes:
            text = text.replace(right, wrong)
        header.write_text(text)

    assert set(mismatches(abi, include, language, tmp_path)) >= {label for label, *_ in mistakes}


@pytest.mark.parametrize("language", COMPILERS)
@pytest.mark.parametrize("header", HEADERS)
def test_header_compiles_alone_in_silence(header: str, language: str) -> None:
    source = f"#include <{header}>\n"
    if language == "c++":
        source = f'extern "C" {{\n{source}}}\n'
    command = [*compiler(language), "-Wall", "-Wextra", "-fsyntax-only", f"-I{INCLUDE}", "-"]
    result = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (0, "")
