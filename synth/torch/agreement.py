"""How a group's ranks confer, so that none goes on alone and hangs.

They use the group's store, since the backend's own collectives may be what cannot run.
"""

from __future__ import annotations

import hashlib
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import msgspec
from torch._C._distributed_c10d import PrefixStore, Store

from synth.errors import SynthError, VerificationError

_PART_BYTES = 4 << 20  # a TCPStore takes 8 MiB at once
_LATE = b"late"


class AbsenceError(SynthError):
    """Some ranks did not come in time. Every rank raises it, those too once they come."""


def digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:15]


@dataclass
class Claim:
    """What this rank is about to do, in words that every rank must share."""

    text: str = ""


class Conference:
    """Rounds in which each rank says a word and the first one answers. All ranks hold the same rounds.

    The outcome of a round is whatever is written first, so a rank that gives up waiting decides for all.
    """

    def __init__(self, store: Store, rank: int, members: Sequence[int], timeout_s: float) -> None:
        name = f"synth/{digest(msgspec.json.encode(members))}"
        life = store.add(f"{name}/life{rank}", 1)  # a store outlives a restarted job, with all its keys
        self._store: Any = PrefixStore(f"{name}/{life}", store)
        self.rank, self.members, self.timeout_s = rank, members, timeout_s
        self._round = 0
        self._litter: list[str] = []

    def ask(
        self,
        word: Callable[[], object],
        answer: Callable[[list[Any]], object],
        patience_s: float | None = None,
    ) -> Any:
        """What the first rank makes of all words. Both are JSON's types, or become them.

        If either function fails, its rank raises that error, and the others one with its cause. Ranks wait
        for each other for `patience_s`, and for the answer as long as the group's timeout.
        """
        try:
            try:
                said = word()
            except Exception as error:
                if getattr(error, "shared_by", None) is not self:
                    self._round_of(None, str(error) or repr(error), answer, patience_s)
                raise
            verdict, content = self._round_of(said, None, answer, patience_s)
            if verdict != "answer":
                raise (VerificationError if verdict == "dissent" else SynthError)(content)
        except Exception as error:
            error.shared_by = self  # type: ignore[attr-defined]
            raise
        return content

    @contextmanager
    def agreeing(self, patience_s: float | None = None) -> Iterator[Claim]:
        """Work that ends in an error on every rank if it fails on one, or if their claims differ.

        The work may itself confer, if it lets the errors of that pass.
        """
        claim, failure = Claim(), None
        try:
            yield claim
        except Exception as error:
            failure = error

        def word() -> str:
            if failure:
                raise failure
            return claim.text

        self.ask(word, self.require_alike, patience_s)

    def require_alike(self, claims: Sequence[str]) -> None:
        for member, claim in zip(self.members, claims, strict=True):
            if claim != claims[0]:
                raise VerificationError(
                    f"Ranks disagree, which would hang. Rank {self.members[0]}: {claims[0]}. Rank {member}: "
                    f"{claim}. Give every rank the same call, cluster, plans and version of synth."
                )

    def _round_of(
        self,
        word: object,
        failure: str | None,
        answer: Callable[[list[Any]], object],
        patience_s: float | None,
    ) -> tuple[str, Any]:
        self._round += 1
        words, count, roll, parts = (f"{self._round}/{name}" for name in ("words", "count", "roll", "parts"))
        self._store.append(words, msgspec.json.encode((self.rank, word, failure)).decode() + "\n")
        if self._store.add(count, 1) == len(self.members):
            self._store.compare_set(roll, "", "all")
        if self._outcome(roll, patience_s or self.timeout_s) == _LATE:
            came = {rank for rank, _, _ in self._read(words)}
            absent = [member for rank, member in enumerate(self.members) if rank not in came]
            raise AbsenceError(
                f"{f'Rank {absent[0]}' if absent else 'A rank'} did not come to confer in time. It may have "
                "died, or run without synth. Start every rank alike."
            )
        own_error = None
        if self.rank == 0:
            reply, own_error = self._reply(self._read(words), answer)
            self._publish(parts, reply, [words, count, roll, parts])
        if (number := self._outcome(parts, self.timeout_s)) == _LATE:
            raise AbsenceError(f"Rank {self.members[0]} gave no answer within the group's timeout. Raise it.")
        if own_error:
            raise own_error
        content = b"".join(self._store.get(f"{parts}{part}") for part in range(int(number)))
        return msgspec.json.decode(zlib.decompress(content), type=tuple[str, Any])

    def _reply(
        self, said: list[tuple[int, Any, str | None]], answer: Callable[[list[Any]], object]
    ) -> tuple[bytes, Exception | None]:
        for rank, _, failure in said:
            if failure is not None:
                return self._failed(rank, failure), None
        try:
            return msgspec.json.encode(("answer", answer([word for _, word, _ in said]))), None
        except VerificationError as error:
            return msgspec.json.encode(("dissent", str(error))), error
        except Exception as error:
            return self._failed(0, str(error) or repr(error)), error

    def _failed(self, rank: int, cause: str) -> bytes:
        return msgspec.json.encode(("failure", f"Rank {self.members[rank]} failed: {cause}"))

    def _publish(self, key: str, reply: bytes, keys: list[str]) -> None:
        """All ranks have come to this round, so they have read the last one, whose keys can go."""
        packed = zlib.compress(reply, 1)
        starts = range(0, len(packed), _PART_BYTES)
        for part, start in enumerate(starts):
            keys.append(f"{key}{part}")
            self._store.set(keys[-1], packed[start : start + _PART_BYTES])
        self._store.compare_set(key, "", str(len(starts)))
        for old in self._litter:
            self._store.delete_key(old)
        self._litter = keys

    def _read(self, key: str) -> list[tuple[int, Any, str | None]]:
        return sorted(msgspec.json.Decoder().decode_lines(self._store.get(key)))

    def _outcome(self, key: str, patience_s: float) -> bytes:
        """Polls, because a store's own wait keeps torch's watchdog threads from it."""
        start, longest_s = time.monotonic(), max(0.02, len(self.members) / 5000)
        while not self._store.check([key]):
            if (waited_s := time.monotonic() - start) > patience_s:
                return bytes(self._store.compare_set(key, "", _LATE.decode()))
            time.sleep(min(1e-4 + waited_s / 4, longest_s))
        return bytes(self._store.get(key))
