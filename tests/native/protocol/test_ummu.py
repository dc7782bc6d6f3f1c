"""The UMMU's checks and translations."""

import pytest
from softub._core._testing import Ummu

WRITE, READ, ATOMIC, ALL = 1, 2, 4, 7
FIRST, SECOND, BOTH = 5, 6, 7
ENTITY, TOKEN_ID, PRIMARY, BACKUP = 1, 9, 0xAAAA, 0xBBBB
BASE, SIZE, OUTPUT = 0x1003, 0x205, 0x70003


def tables(*, stages=FIRST, rights=ALL, page_rights=ALL, **permission):
    """Two mapped pages, of which SIZE bytes at BASE are permitted."""
    ummu = Ummu()
    ummu.set_entity(ENTITY, stages)
    ummu.set_token(ENTITY, TOKEN_ID)
    assert ummu.map(ENTITY, TOKEN_ID, 0x1000, 0x2000, 0x70000, page_rights)
    assert ummu.permit(ENTITY, TOKEN_ID, BASE, SIZE, rights, PRIMARY, BACKUP, **permission)
    return ummu


def access(ummu, **changes):
    usual = {"entity": ENTITY, "token_id": TOKEN_ID, "token_value": PRIMARY}
    return ummu.translate(**usual | {"address": BASE, "length": 1, "right": READ} | changes)


def test_the_entity_and_token_id_must_exist():
    assert access(tables()) == [(OUTPUT, 1)]
    assert access(tables(), entity=2) == "entity"
    assert access(tables(), token_id=10) == "token_id"


@pytest.mark.parametrize("stages", range(5))
def test_st_modes_below_five_refuse(stages):
    assert access(tables(stages=stages)) == "stages"


def test_ranges_are_exact_to_the_byte():
    ummu = tables()
    assert access(ummu, length=SIZE) == [(OUTPUT, SIZE)]
    assert access(ummu, address=BASE + SIZE - 1) == [(OUTPUT + SIZE - 1, 1)]
    assert access(ummu, address=BASE - 1, length=2) == "range"
    assert access(ummu, address=BASE + SIZE) == "range"
    assert access(ummu, length=SIZE + 1) == "range"
    assert access(ummu, address=BASE + 2, length=2**64 - 1) == "range"


def test_an_access_may_not_span_two_ranges():
    ummu = tables()
    assert ummu.permit(ENTITY, TOKEN_ID, BASE + SIZE, 16, ALL, PRIMARY, BACKUP)
    assert access(ummu, address=BASE + SIZE) == [(OUTPUT + SIZE, 1)]
    assert access(ummu, address=BASE + SIZE - 1, length=2) == "range"


@pytest.mark.parametrize(
    ("base", "size"), [(BASE - 1, 2), (BASE + SIZE - 1, 9), (0, 1 << 20), (5, 0), (2**64 - 1, 2)]
)
def test_a_range_that_overlaps_is_empty_or_wraps_is_not_entered(base, size):
    assert not tables().permit(ENTITY, TOKEN_ID, base, size, ALL, 0, 0)


@pytest.mark.parametrize("rights", range(8))
@pytest.mark.parametrize("right", [WRITE, READ, ATOMIC])
def test_both_tables_must_allow_the_access_type(rights, right):
    allowed = [(OUTPUT, 1)] if rights & right else None
    assert access(tables(rights=rights), right=right) == (allowed or "right")
    assert access(tables(page_rights=rights), right=right) == (allowed or "translation")


def test_either_token_value_passes_and_no_other():
    assert access(tables(), token_value=BACKUP) == [(OUTPUT, 1)]
    for value in (0, PRIMARY + 1, None):
        assert access(tables(), token_value=value) == "token_value"
        assert access(tables(checks_token=False), token_value=value) == [(OUTPUT, 1)]


def test_an_exclusive_entry_needs_the_e_bit():
    in_tct = tables()
    in_tct.set_token(ENTITY, TOKEN_ID, exclusive=True)
    for ummu in (in_tct, tables(exclusive=True)):
        assert access(ummu) == "exclusive"
        assert access(ummu, exclusive=True) == [(OUTPUT, 1)]
    assert access(tables(), exclusive=True) == [(OUTPUT, 1)]


def test_the_mapt_counts_only_if_both_entries_enable_it():
    off_in_tect, off_in_tct = tables(), tables()
    off_in_tect.set_entity(ENTITY, FIRST, checks_mapt=False)
    off_in_tct.set_token(ENTITY, TOKEN_ID, checks_mapt=False)
    for ummu in (off_in_tect, off_in_tct):
        assert access(ummu, address=0x1000, token_value=0) == [(0x70000, 1)]
        assert access(ummu, address=0x3000) == "translation"


def test_an_access_of_no_length_skips_the_checks():
    assert access(tables(), token_id=0, token_value=0, address=0, length=0) == []


def test_discontiguous_extents_give_pieces_and_a_hole_gives_none():
    ummu = tables()
    ummu.permit(ENTITY, TOKEN_ID, 0x2F00, 0x1000, ALL, PRIMARY, BACKUP)
    ummu.map(ENTITY, TOKEN_ID, 0x3000, 0x10, 0x500)
    assert access(ummu, address=0x2FFD, length=0x13) == [(0x71FFD, 3), (0x500, 0x10)]
    assert access(ummu, address=0x2FFD, length=0x14) == "translation"


def test_two_stages_compose():
    ummu = tables(stages=BOTH)
    assert access(ummu) == "translation"
    ummu.map(ENTITY, None, 0x70000, 8, 0x900)
    ummu.map(ENTITY, None, 0x70008, 8, 0x300, READ)
    assert access(ummu, length=9) == [(0x903, 5), (0x300, 4)]
    assert access(ummu, length=9, right=WRITE) == "translation"
    assert access(ummu, token_value=0) == "token_value"
    ummu.set_entity(ENTITY, FIRST)
    assert access(ummu, length=9) == [(OUTPUT, 9)]


def test_the_second_stage_alone_skips_the_tct():
    ummu = tables(stages=SECOND)
    ummu.map(ENTITY, None, 0x1000, 16, 0x900)
    assert access(ummu, token_id=0, token_value=None) == [(0x903, 1)]
