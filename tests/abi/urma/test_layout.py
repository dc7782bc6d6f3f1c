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


@pytest.fixture(scope="module")
def abi() -> dict:
    if not ABI_JSON.exists():
        pytest.skip("needs ../shared/abi/urma-abi.json beside the repository")
    if platform.machine() != "x86_64":
        pytest.skip("the recorded layouts are those of x86-64")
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


def mismatches(abi: dict, include: Path, language: str, folder: Path) -> list[str]:
    """The labels of the facts that the headers in `include` get wrong."""
    wanted = list(facts(abi))
    source = [
        *(f"#include <{header}>" for header in HEADERS),
        PRELUDE,
        *(f"C_LINKAGE({name})" for name in functions(abi)),
        "int main(void) {",
        *(f'printf("%lld\\n", (long long)({fact.expression}));' for fact in wanted),
        "}",
    ]
    program = folder / "layout"
    command = [*compiler(language), f"-I{include}", "-", "-o", program]
    subprocess.run(command, input="\n".join(source), text=True, check=True)
    values = map(int, subprocess.check_output([program]).split())
    return [fact.label for fact, got in zip(wanted, values, strict=True) if got != fact.expected]


@pytest.mark.parametrize("language", COMPILERS)
def test_headers_match_the_recorded_abi(abi: dict, language: str, tmp_path: Path) -> None:
    assert mismatches(abi, INCLUDE, language, tmp_path) == []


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
