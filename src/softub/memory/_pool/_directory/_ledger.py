"""Running totals in the directory, so that room and quotas are checked without reading any region.

Each lender has an account, and so has each tenant that has a quota. Its total is the sum of the
keys `#ledger/KIND/NAME/SLOT`, of which one is the base. There are two ways to change it:

- Fold all slots into the base, provided that no slot has changed. This can use the last byte.
- Add to one slot, provided that neither it nor the base has changed. No slot may pass an even share
  of the room that the base leaves, so changes that do not see each other cannot pass the limit.

Many small allocations therefore commit side by side. Those that are too large for a share take
turns, but few of them fit.
"""

import secrets
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from softub.memory._pool._directory._cache import Cache
from softub.memory._pool._directory._entries import Entries
from softub.memory._pool._records._state import Measure, State, Totals

_ROOT, _BASE = "#ledger/", "base"
_SLOTS = [str(n) for n in range(16)]

Amounts: TypeAlias = dict[Measure, int]


class Account(NamedTuple):
    kind: str
    name: str

    def key(self, slot: str) -> str:
        return f"{_ROOT}{self.kind}/{self.name}/{slot}"

    def limit(self, state: State) -> int | None:
        """None means that there is no such account."""
        if self.kind == "tenants":
            return state.quotas.get(self.name)
        return state.lenders[self.name].pages if self.name in state.lenders else None


# The kind of account that has each measure, and the measure that each kind limits.
_KINDS: dict[Measure, str] = {"used": "lenders", "count": "lenders", "charged": "tenants"}
_LIMITED: dict[str, Measure] = {"lenders": "used", "tenants": "charged"}


class Ledger:
    """Each account is read once, so a change is checked against the totals that it saw."""

    def __init__(self, entries: Entries, cache: Cache) -> None:
        self._entries, self._cache = entries, cache
        # Each account's texts, by slot.
        self._texts: dict[Account, Mapping[str, str]] = {}
        self._listed: set[str] = set()

    def total(self, measure: Measure, name: str | None) -> Counter[str]:
        """That of one account, or of all that have the measure."""
        kind = _KINDS[measure]
        accounts = self._all(kind) if name is None else [Account(kind, name)]
        return Counter(
            {
                account.name: sum(each.get(measure, 0) for each in self._slots(account).values())
                for account in accounts
            }
        )

    def add(
        self, totals: Totals, state: State, *, may_fold: bool
    ) -> tuple[dict[str, str | None], dict[str, str | None]]:
        """What a transaction must expect and change, to add these to the accounts of `state`."""
        expected: dict[str, str | None] = {}
        changes: dict[str, Amounts] = {}
        for account, amounts in _by_account(totals, state).items():
            slots, slot = self._slots(account), secrets.choice(_SLOTS)
            written = {slot: _sum(slots.get(slot, {}), amounts)}
            read = [_BASE, slot]
            if may_fold or not _is_within_shares(account, amounts, slots | written, state):
                written = {each: {} for each in slots} | {_BASE: _sum(amounts, *slots.values())}
                read = [_BASE, *_SLOTS]
            expected |= {account.key(each): self._texts[account].get(each) for each in read}
            changes |= {account.key(each): held for each, held in written.items()}
        return expected, {key: self._entries.encode(key, n or None) for key, n in changes.items()}

    def _all(self, kind: str) -> list[Account]:
        if kind not in self._listed:
            found: defaultdict[Account, dict[str, str]] = defaultdict(dict)
            for key, text in self._cache.list(f"{_ROOT}{kind}/").items():
                name, _, slot = key.rpartition("/")
                found[Account(kind, name)][slot] = text
            self._texts = {**found, **self._texts}
            self._listed.add(kind)
        return [account for account in list(self._texts) if account.kind == kind]

    def _slots(self, account: Account) -> dict[str, Amounts]:
        if account not in self._texts:
            is_empty = account.kind in self._listed
            self._texts[account] = {} if is_empty else self._cache.list(account.key(""))
        texts = self._texts[account]
        return {slot: self._entries.decode(account.key(slot), text) for slot, text in texts.items()}


def rewrite(entries: Entries, totals: Totals, state: State) -> dict[str, str | None]:
    """The changes that make it hold these, in a transaction that no other has preceded."""
    held = {_ROOT + key: value for key, value in entries.list(_ROOT).items()}
    due = {account.key(_BASE): n for account, n in _by_account(totals, state).items()}
    return {
        key: entries.encode(key, due.get(key))
        for key in held | due
        if held.get(key) != due.get(key)
    }


def _by_account(totals: Totals, state: State) -> dict[Account, Amounts]:
    accounts: defaultdict[Account, Amounts] = defaultdict(dict)
    for (measure, name), amount in totals.items():
        if amount and (account := Account(_KINDS[measure], name)).limit(state) is not None:
            accounts[account][measure] = amount
    return accounts


def _is_within_shares(
    account: Account, added: Amounts, slots: Mapping[str, Amounts], state: State
) -> bool:
    measure = _LIMITED[account.kind]
    if added.get(measure, 0) <= 0:
        return True
    held = {slot: amounts.get(measure, 0) for slot, amounts in slots.items()}
    share = ((account.limit(state) or 0) - held.pop(_BASE, 0)) // len(_SLOTS)
    # The others too, since the limit may have been lowered. One that is absent holds 0.
    return max(0, *held.values()) <= share


def _sum(*amounts: Amounts) -> Amounts:
    sums = {measure: sum(each.get(measure, 0) for each in amounts) for measure in _KINDS}
    return {measure: n for measure, n in sums.items() if n}
