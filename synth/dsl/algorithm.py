"""An algorithm being written: each call is checked at once, and remembered with its line."""

from __future__ import annotations

import numbers
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import permutations
from typing import SupportsIndex

import numpy as np

from synth.collective import EVERY, Collective
from synth.costmodel.switches import switch_domains
from synth.dsl.steps import assign_steps
from synth.errors import InputError, VerificationError
from synth.kinds import Kind
from synth.schedule import Moves, Schedule
from synth.schedule.checker import check_schedule
from synth.topology.model import Cluster

MAX_MOVES = 1 << 22

Numbers = SupportsIndex | Iterable[SupportsIndex]


@dataclass(slots=True)
class _Value:
    """What one rank holds of one chunk, and the operations that made it or have read it."""

    contributors: int  # one bit for each rank
    writers: list[int] = field(default_factory=list)
    readers: list[int] = field(default_factory=list)
    after: tuple[int, ...] = ()  # what a further addend must follow, unless the sum has been read


class Algorithm:
    """One collective on one cluster. Calls take effect in the order of the program.

    A rank holds at most one value of each chunk. `split` counts the chunks in one rank's share, or in
    the whole message for allreduce, broadcast and reduce. Every argument that names a rank or a chunk
    may name several. `nodes` lists the ranks of each node, and `switches` those of each switch that can sum
    and broadcast.
    """

    def __init__(
        self, cluster: Cluster, collective: str, *, split: int = 1, root: int = 0, name: str | None = None
    ) -> None:
        kind = Kind.parse(collective)
        if kind is Kind.ALLTOALLV:
            raise InputError(f"{_caller()}: alltoallv is planned for each matrix. Use another collective.")
        self.name, self.ranks = name, range(cluster.ranks)
        self.nodes = [np.flatnonzero(cluster.node_of_rank == node).tolist() for node in range(cluster.nodes)]
        domain = switch_domains(cluster)
        self.switches = [np.flatnonzero(domain == each).tolist() for each in np.unique(domain[domain >= 0])]
        self._switched: list[int] = []  # operations
        self._line = _caller()
        (split,), (root,) = self._numbers("split", [split], range(1, MAX_MOVES)), self._ranks([root])
        self._collective = Collective(kind, cluster.ranks, split, root)
        self._require_room(self._collective.chunks)
        self._origin = self._collective.origin(np.arange(self._collective.chunks)).tolist()
        self._values: dict[tuple[int, int], _Value] = {}
        self._moves: list[tuple[int, int, int, int, bool]] = []  # the operation stands in for the step
        self._lines: list[str] = []  # of each operation
        self._before: list[int] = []  # pairs of operations, end to end: the second must follow the first

    def chunks(self, origin: int | None = None, destination: int | None = None) -> list[int]:
        """The chunks that start on one rank, or must end on one, or both; by default, all of them."""
        self._line, collective = _caller(), self._collective
        shares = [
            range(collective.ranks) if end is None else self._ranks([end]) for end in (origin, destination)
        ]
        if collective.kind is Kind.ALLTOALL:
            firsts = [src * collective.ranks + dst for src in shares[0] for dst in shares[1]]
        elif collective.kind.shared_out:
            firsts = list(shares[collective.kind in (Kind.REDUCESCATTER, Kind.SCATTER)])
        else:
            firsts = [0]
        ends_on_root = collective.kind in (Kind.REDUCE, Kind.GATHER)
        if collective.kind.rooted and collective.root not in shares[ends_on_root]:
            return []
        return [first * collective.split + piece for first in firsts for piece in range(collective.split)]

    def copy(self, chunks: Numbers, src: int, dst: Numbers) -> None:
        """Replace what each `dst` holds of the chunks with what `src` holds. `src` itself is skipped."""
        self._line = _caller()
        (sender,), receivers = self._ranks([src]), self._ranks(dst)
        for chunk in self._chunks(chunks):
            sent = self._held(chunk, sender)
            for receiver in (rank for rank in receivers if rank != sender):
                old = self._values.get((chunk, receiver)) or _Value(0)
                operation = self._record(chunk, [(sender, receiver)], False, sent, old)
                sent.readers.append(operation)
                self._values[chunk, receiver] = _Value(sent.contributors, [operation], after=(operation,))

    def reduce(self, chunks: Numbers, src: Numbers, dst: int) -> None:
        """Add what each `src` holds of the chunks to what `dst` holds. `dst` itself is skipped."""
        self._line = _caller()
        senders, (receiver,) = self._ranks(src), self._ranks([dst])
        for chunk in self._chunks(chunks):
            for sender in (rank for rank in senders if rank != receiver):
                contributors = self._sum(chunk, [receiver, sender])
                sent, total = self._held(chunk, sender), self._held(chunk, receiver)
                if total.readers:
                    total = self._values[chunk, receiver] = _Value(0, after=tuple(total.readers))
                operation = self._record(chunk, [(sender, receiver)], True, sent, _Value(0, [*total.after]))
                sent.readers.append(operation)
                total.writers.append(operation)
                total.contributors = contributors

    def exchange(self, chunks: Numbers, ranks: Iterable[SupportsIndex]) -> None:
        """The ranks send each other the chunks at once, and each forms the same sum, bit for bit."""
        self._line = _caller()
        members = sorted(self._ranks(ranks))
        for chunk in self._chunks(chunks) if len(members) > 1 else ():
            contributors = self._sum(chunk, members)
            old = [self._held(chunk, rank) for rank in members]
            operation = self._record(chunk, list(permutations(members, 2)), True, _Value(0), *old)
            for rank in members:
                self._values[chunk, rank] = _Value(contributors, [operation], after=(operation,))

    def switch_copy(self, chunks: Numbers, src: int) -> None:
        """Broadcast the chunks from `src` to all other ranks of its switch, which sends them only once."""
        self._line = _caller()
        sender, others = self._around(src)
        for chunk in self._chunks(chunks):
            sent, old = (
                self._held(chunk, sender),
                [self._values.get((chunk, rank)) or _Value(0) for rank in others],
            )
            operation = self._record(chunk, [(sender, rank) for rank in others], False, sent, *old)
            sent.readers.append(operation)
            self._switched.append(operation)
            for rank in others:
                self._values[chunk, rank] = _Value(sent.contributors, [operation], after=(operation,))

    def switch_reduce(self, chunks: Numbers, dst: int) -> None:
        """Have the switch sum what all its ranks hold of the chunks, and hand that to `dst`."""
        self._line = _caller()
        receiver, others = self._around(dst)
        for chunk in self._chunks(chunks):
            contributors, sent = (
                self._sum(chunk, [receiver, *others]),
                [self._held(chunk, rank) for rank in others],
            )
            read = _Value(0, [writer for value in sent for writer in value.writers])
            operation = self._record(
                chunk, [(rank, receiver) for rank in others], True, read, self._held(chunk, receiver)
            )
            for value in sent:
                value.readers.append(operation)
            self._switched.append(operation)
            self._values[chunk, receiver] = _Value(contributors, [operation], after=(operation,))

    def _around(self, given: int) -> tuple[int, list[int]]:
        """A rank, and the other ranks of its switch."""
        (rank,) = self._ranks([given])
        for members in self.switches:
            if rank in members:
                return rank, [other for other in members if other != rank]
        raise VerificationError(
            f"{self._line}: no switch can sum or broadcast for rank {rank}: its machine has none, or a fault "
            "rules it out. Use copy and reduce for the ranks that are not in `switches`."
        )

    def _schedule(self, cluster: Cluster, name: str) -> Schedule:
        """The finished algorithm, checked against its collective and its cluster."""
        self._check_results()
        moves = Moves.of(*np.array(self._moves, np.int64).reshape(-1, 5).T)
        moves = replace(moves, switched=np.isin(moves.step, self._switched))
        first, _ = Moves.of(0, moves.src, moves.dst, 0).transfers()
        for row in np.sort(first[~cluster.paths(moves.src[first], moves.dst[first]).reachable])[:1]:
            raise VerificationError(
                f"{self._lines[moves.step[row]]}: rank {moves.src[row]} has no path to rank {moves.dst[row]} "
                f"on {cluster.name}. Relay {self._describe(moves.chunk[row])} through another rank."
            )
        moves = assign_steps(moves, np.array(self._before, np.int64).reshape(-1, 2))
        schedule = Schedule.whole(self.name or name, self._collective, moves)
        try:
            check_schedule(schedule)
        except VerificationError as error:  # all else has been checked: only the order of sums is left
            chunk = int(re.findall(r"chunk (\d+)", str(error))[0])
            raise VerificationError(
                f"{self._last_line(chunk)}: {error} Sum it on one rank and copy it, or use exchange."
            ) from error
        return schedule

    def _record(
        self, chunk: int, pairs: list[tuple[int, int]], reduces: bool, read: _Value, *replaced: _Value
    ) -> int:
        """A new operation, whose moves share a step."""
        self._require_room(len(self._moves) + len(pairs))
        operation = len(self._lines)
        self._lines.append(self._line)
        self._moves += [(operation, src, dst, chunk, reduces) for src, dst in pairs]
        for earlier in (read.writers, *(value.readers or value.writers for value in replaced)):
            for other in earlier:
                self._before += other, operation
        return operation

    def _held(self, chunk: int, rank: int) -> _Value:
        if (chunk, rank) not in self._values:
            if self._origin[chunk] not in (rank, EVERY):
                raise VerificationError(
                    f"{self._line}: rank {rank} does not hold {self._describe(chunk)}. Copy it there first."
                )
            self._values[chunk, rank] = _Value(1 << rank)
        return self._values[chunk, rank]

    def _sum(self, chunk: int, ranks: list[int]) -> int:
        if not self._collective.kind.reduces:
            raise VerificationError(
                f"{self._line}: {self._collective.kind} never sums {self._describe(chunk)}. Copy it instead."
            )
        total = 0
        for rank in ranks:
            if twice := total & self._held(chunk, rank).contributors:
                raise VerificationError(
                    f"{self._line}: {self._describe(chunk)} on rank {ranks[0]} would count the contribution "
                    f"of rank {_lowest_bit(twice)} twice. Add each contribution once."
                )
            total |= self._held(chunk, rank).contributors
        return total

    def _check_results(self) -> None:
        destinations = self._collective.destination(np.arange(self._collective.chunks)).tolist()
        for chunk, (origin, destination) in enumerate(zip(self._origin, destinations, strict=True)):
            expected = (1 << len(self.ranks)) - 1 if origin == EVERY else 1 << origin
            for rank in self.ranks if destination == EVERY else [destination]:
                value = self._values.get((chunk, rank)) or _Value(expected & 1 << rank)
                if missing := expected & ~value.contributors:
                    line = self._lines[value.writers[-1]] if value.writers else self._last_line(chunk)
                    problem = (
                        f"rank {rank} ends with {self._describe(chunk)} without the contribution of rank "
                        f"{_lowest_bit(missing)}. Reduce it in, or copy the whole sum there."
                        if origin == EVERY
                        else f"rank {rank} never receives {self._describe(chunk)}. Copy it there."
                    )
                    raise VerificationError(f"{line}: {problem}")

    def _last_line(self, chunk: int) -> str:
        """Where the chunk last moved; for one that never did, where the program ended."""
        lines = (self._lines[move[0]] for move in reversed(self._moves) if move[3] == chunk)
        return next(lines, self._line)

    def _describe(self, chunk: int) -> str:
        ends = ("from", self._origin[chunk]), ("for", int(self._collective.destination(np.array(chunk))))
        known = " ".join(f"{word} rank {rank}" for word, rank in ends if rank != EVERY)
        return f"chunk {chunk} ({known})" if known else f"chunk {chunk}"

    def _ranks(self, given: Numbers) -> list[int]:
        return self._numbers("rank", given, self.ranks)

    def _chunks(self, given: Numbers) -> list[int]:
        return self._numbers("chunk", given, range(len(self._origin)))

    def _numbers(self, what: str, given: Numbers, valid: range) -> list[int]:
        found = []
        for number in given if isinstance(given, Iterable) else [given]:
            if not isinstance(number, int | numbers.Integral) or int(number) not in valid:
                raise InputError(
                    f"{self._line}: there is no {what} {number!r:.40}. "
                    f"Give a whole number from {valid[0]} to {valid[-1]}."
                )
            found.append(int(number))
        return found

    def _require_room(self, moves: int) -> None:
        if moves > MAX_MOVES:
            raise InputError(
                f"{self._line}: past the limit of {MAX_MOVES:,} moves. Use fewer chunks or ranks."
            )


def _caller() -> str:
    """The line that called the calling method."""
    frame = sys._getframe(2)
    return sys.intern(f"{frame.f_code.co_filename}, line {frame.f_lineno}")


def _lowest_bit(bits: int) -> int:
    return (bits & -bits).bit_length() - 1
