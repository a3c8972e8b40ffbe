"""Where each value lives. One job makes a value, and writes it to every place in which somebody will look."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from synth.arrays import Bools, sort_order
from synth.errors import LimitError
from synth.kinds import Kind
from synth.schedule import Schedule
from synth.targets.onesided.lowering.options import Abilities, Parameters
from synth.targets.onesided.program import SWITCH, Buffer
from synth.targets.versions import trace


@dataclass(eq=False, slots=True)
class Cell:
    """The place of one chunk. Cells of scratch get their index last, in the order of their keys."""

    rank: int
    buffer: Buffer
    index: int = -1
    key: tuple[int, ...] = ()
    members: tuple[Cell, ...] = ()  # of a cell on the switch

    @property
    def places(self) -> tuple[Cell, ...]:
        return self.members or (self,)


@dataclass(eq=False, slots=True)
class Job:
    """A `Move` of single chunks; or, through a port, one transfer, whose source k goes to target k."""

    rank: int
    step: int  # twice the schedule's; a port's comes before the jobs that it feeds
    sources: list[Cell]
    targets: list[Cell] = field(default_factory=list)
    port: bool = False


class Placement:
    """`jobs` lists them so that each follows all that it depends on."""

    def __init__(
        self, schedule: Schedule, abilities: Abilities, parameters: Parameters, in_place: bool, port: Bools
    ) -> None:
        self.collective = collective = schedule.collective
        self.abilities, self.parameters, self.in_place = abilities, parameters, in_place
        self.direct = abilities.direct and not parameters.packets
        self.direct &= not (in_place and collective.kind in (Kind.GATHER, Kind.SCATTER))
        self.transit = Buffer.PACKETS if parameters.packets else Buffer.SCRATCH
        moves, versions = schedule.expanded.moves, trace(schedule)
        switched = moves.switched & (abilities.switch and not parameters.packets)
        self.groups = schedule.switch_groups if switched.any() else {}

        self.rank, self.chunk, self.step = (
            c.tolist() for c in (versions.rank, versions.chunk, versions.step)
        )
        chunk = versions.chunk.astype(np.int64)
        self.input_index, self.output_index = collective.input_index(chunk), collective.output_index(chunk)
        self.arrivals: dict[int, list[tuple[int, bool, bool]]] = defaultdict(list)  # source, port, switched
        for target, *arrival in zip(
            *(c.tolist() for c in (versions.target, versions.source, port, switched)), strict=True
        ):
            self.arrivals[target].append(tuple(arrival))
        self.is_sum, self.ordered = (versions.operands > 0).tolist(), versions.ordered.tolist()
        self.jobs: list[Job] = []
        self.maker: dict[int, Job] = {}
        self.held: dict[int, list[Cell]] = defaultdict(list)  # where a version lies on its own rank
        self.transfers: dict[tuple[int, int, int], Job] = {}
        self.on_switch: dict[tuple[int, int, int], Cell] = {}
        self.spent: dict[int, Cell | None] = {}  # where an operand landed, which its sum may overwrite
        self.landed: dict[Cell, Job] = {}  # cells that a peer's thread writes, and its job

        unread = np.bincount(versions.source, minlength=len(versions)) == 0
        plain_sum = (versions.operands > 0) & (np.bincount(versions.target, switched, len(versions)) == 0)
        once = collective.kind is not Kind.ALLREDUCE or moves.reduces.sum() == collective.chunks * (
            collective.ranks - 1
        )
        absorbed = (plain_sum & unread & np.roll(plain_sum, -1) & once).tolist()  # by the next sum
        for version in sort_order(versions.step).tolist():
            if self.step[version] == 0:
                self.held[version].append(self._user(version, Buffer.INPUT))
            elif not self.is_sum[version]:
                self._copy(version, *self.arrivals[version][0])
            elif absorbed[version]:
                self.arrivals[version + 1] += self.arrivals[version]
            else:
                own = version - 1
                while absorbed[own]:
                    own -= 1
                self._sum(version, own)
        self.jobs.sort(key=lambda job: job.step)
        self._deliver(np.flatnonzero(versions.final).tolist())

    def address(self, cell: Cell) -> object:
        """Equal for cells that are the same memory."""
        if cell.buffer >= Buffer.SCRATCH:
            return cell
        if not self.in_place:
            return cell.rank, cell.buffer, cell.index
        length = self.collective.output_chunks if cell.buffer else self.collective.input_chunks
        return cell.rank, cell.index + cell.rank * length * (length < self.collective.buffer_chunks)

    def _user(self, version: int, buffer: Buffer) -> Cell:
        """In place, it is named in the larger buffer, which is the one that peers can address."""
        rank, collective = self.rank[version], self.collective
        index = int((self.output_index if buffer else self.input_index)[version])
        if self.in_place and collective.kind in (Kind.ALLGATHER, Kind.REDUCESCATTER):
            larger = Buffer.OUTPUT if collective.kind is Kind.ALLGATHER else Buffer.INPUT
            return Cell(rank, larger, self.chunk[version])
        return Cell(rank, buffer, index)

    def _cell(self, version: int, buffer: Buffer, peer: int = -1) -> Cell:
        return Cell(self.rank[version], buffer, key=(self.step[version], 0, peer, self.chunk[version]))

    def _job(self, version: int, sources: list[Cell]) -> Job:
        self.jobs.append(Job(self.rank[version], 2 * self.step[version], sources))
        return self.jobs[-1]

    def _write(self, version: int, cell: Cell) -> Cell:
        """Has the value written there too. A value that merely lies somewhere gets a job that reads it."""
        if version not in self.maker:
            self.maker[version] = self._job(version, self.held[version][:1])
        self.maker[version].targets.append(cell)
        return cell

    def _held(self, version: int, *buffers: Buffer) -> Cell:
        """A local cell with the value, in one of these buffers; if there is none yet, in the first."""
        for cell in self.held[version]:
            if cell.buffer in buffers:
                return cell
        spent = self.spent.get(version) if buffers[0] is Buffer.SCRATCH else None
        self.held[version].append(self._write(version, spent or self._cell(version, buffers[0])))
        return self.held[version][-1]

    def _exposed(self, version: int) -> Cell:
        return self._held(version, Buffer.SCRATCH, *[Buffer.INPUT, Buffer.OUTPUT] * self.direct)

    def _bring(self, version: int, source: int, port: bool, pull: bool) -> Cell:
        """A cell from which this version's rank can read the source."""
        if pull and not port:
            return self._exposed(source)
        src, dst, step = self.rank[source], self.rank[version], self.step[version]
        cell = self._cell(version, self.transit, src)
        if not port:
            self._write(source, cell)
            self.landed[cell] = self.maker[source]
            return cell
        sent = self._held(source, self.transit)
        if not sent.key[1]:  # what leaves in one message lies together
            sent.key = step, 1, dst, self.chunk[version]
        if (step, src, dst) not in self.transfers:
            self.transfers[step, src, dst] = Job(src, 2 * step - 1, [], port=True)
            self.jobs.append(self.transfers[step, src, dst])
        self.transfers[step, src, dst].sources.append(sent)
        self.transfers[step, src, dst].targets.append(cell)
        return cell

    def _copy(self, version: int, source: int, port: bool, switched: bool) -> None:
        rank = self.rank[version]
        if switched:
            cell = self._broadcast(source, self.step[version])
            self.held[version].append(cell.members[self.groups[rank].index(rank)])
        elif (cell := self._bring(version, source, port, self.parameters.pull_copies)).rank == rank:
            self.held[version].append(cell)
        else:
            self.maker[version] = self._job(version, [cell])

    def _symmetric(self, version: int, step: int, owner: int) -> Cell:
        """A cell that has one address on the whole group."""
        key = -1, step, self.chunk[version], owner
        members = tuple(Cell(rank, Buffer.SCRATCH, key=key) for rank in self.groups[self.rank[version]])
        return Cell(SWITCH, Buffer.SCRATCH, members=members)

    def _broadcast(self, version: int, step: int) -> Cell:
        if (key := (version, 0, 0)) not in self.on_switch:
            cell = self.on_switch[key] = self._write(
                version, self._symmetric(version, step, self.rank[version])
            )
            self.landed[cell] = self.maker[version]
            self.held[version] += [each for each in cell.members if each.rank == self.rank[version]]
        return self.on_switch[key]

    def _switch_sum(self, version: int, own: int) -> None:
        rank, step = self.rank[version], self.step[version]
        operands = sorted([own, *(source for source, _, _ in self.arrivals[version])])
        if (key := (operands[0], step, 1)) not in self.on_switch:
            if self.direct and not any(self.step[each] for each in operands):
                members = tuple(self.held[each][0] for each in operands)
                self.on_switch[key] = Cell(SWITCH, members[0].buffer, members=members)
            else:
                self.on_switch[key] = self._symmetric(version, step, -1)
                for operand, cell in zip(operands, self.on_switch[key].members, strict=True):
                    self._write(operand, cell)
        self.maker[version] = self._job(version, [self.on_switch[key]])
        if not self.abilities.any_move:  # the sum goes to all, and this rank takes it from there
            self._broadcast(version, step)
            self.held[version] = [cell for cell in self.held[version] if cell.rank == rank]
            del self.maker[version]

    def _sum(self, version: int, own: int) -> None:
        if self.arrivals[version][0][2]:
            self._switch_sum(version, own)
            return
        rank, fan, ordered = self.rank[version], self.abilities.fan, self.ordered[version]
        arrivals = sorted(
            self.arrivals[version],
            key=lambda each: (self.rank[each[0]] - rank * (not ordered)) % self.collective.ranks,
        )
        cells = [
            self._bring(version, source, port, self.parameters.pull_sums) for source, port, _ in arrivals
        ]
        position = sum(self.rank[source] < rank for source, _, _ in arrivals) if ordered else 0
        if self.parameters.packets and not self.abilities.any_move:
            self._sum_packets(version, own, cells, position if ordered else min(fan, len(cells)))
            return
        if self.parameters.pipelined and not (self.parameters.slots or self.direct):
            self.spent[version] = next((cell for cell in cells if cell.rank == rank), None)
        if not ordered:
            cells.sort(key=lambda cell: cell.rank != rank)
        cells.insert(position, self._held(own, self.transit, *Buffer))
        while True:
            count = min(len(cells), fan + 1)
            if not self.abilities.any_move:
                if cells[0].rank != rank or (ordered and self.parameters.pull_sums):
                    raise LimitError(
                        "This target cannot pull operands in a fixed order. Let the peers write them."
                    )
                sides = [cell.rank == rank for cell in cells[1:count]]
                count = 1 + (sides.index(not sides[0]) if len(set(sides)) > 1 else len(sides))
            self.maker[version] = job = self._job(version, cells[:count])
            if count == len(cells):
                return
            job.targets.append(self._cell(version, self.transit, -count - len(cells)))
            cells = job.targets + cells[count:]

    def _sum_packets(self, version: int, own: int, cells: list[Cell], position: int) -> None:
        """Each move adds packets to a plain value, last. All ranks that form this sum group it alike."""
        fan, plain = self.abilities.fan, (Buffer.SCRATCH, Buffer.INPUT, Buffer.OUTPUT)
        last = min(fan, len(cells))
        if position == last and any(cell.buffer in plain for cell in self.held[own]):
            total = self._held(own, *plain)
        else:
            cells.insert(position, self._held(own, Buffer.PACKETS))
            total = self._plain(version)
            self._job(version, [cells.pop(last)]).targets.append(total)
        for start in range(0, len(cells), fan):
            self.maker[version] = self._job(version, [*cells[start : start + fan], total])
            total = self._plain(version)
            self.maker[version].targets.append(total)
        self.held[version].append(total)

    def _plain(self, version: int) -> Cell:
        """For a partial sum between packets: the chunk's place in the output, if this rank has one."""
        destination = int(self.collective.destination(np.array(self.chunk[version])))
        has_home = destination in (-1, self.rank[version])
        return self._user(version, Buffer.OUTPUT) if has_home else self._cell(version, Buffer.SCRATCH)

    def _deliver(self, finals: list[int]) -> None:
        """A result goes straight to the output, unless an input that lies there is still needed then."""
        users: dict[object, list[Job]] = defaultdict(list)
        for job in self.jobs:
            for cell in job.sources + job.targets:
                for place in cell.places if cell.buffer < Buffer.SCRATCH else ():
                    users[self.address(place)].append(job)
        position = {job: number for number, job in enumerate(self.jobs)}

        def is_free(home: Cell, job: Job) -> bool:
            return all(
                other.step < job.step or (other.rank == job.rank and position[other] <= position.get(job, -1))
                for other in users[self.address(home)]
            )

        homes = {version: self._user(version, Buffer.OUTPUT) for version in finals}
        home_of = {cell: home for version, home in homes.items() for cell in self.held[version]}
        for cell, job in self.landed.items() if self.direct else ():
            if all(place in home_of and is_free(home_of[place], job) for place in cell.places):
                for place in cell.places:
                    cell.buffer = place.buffer = home_of[place].buffer
                    place.index = home_of[place].index
        for version, home in homes.items():
            if any(self.address(cell) == self.address(home) for cell in self.held[version]):
                continue
            maker = self.maker.get(version)
            if maker and is_free(home, maker):
                maker.targets.insert(0, home)
            else:
                source = self._held(version, self.transit, *Buffer)
                self.jobs.append(Job(home.rank, 1 << 62, [source], [home]))
