"""A whole target in one module. Its program is a line of text for each move, and each step costs a launch."""

from dataclasses import replace

import numpy as np

from synth.collective import Collective
from synth.costmodel.links import analyse_schedule
from synth.errors import VerificationError
from synth.kinds import Kind
from synth.schedule import Moves, Schedule
from synth.schedule.checker import check_schedule
from synth.targets.call import Finding
from synth.targets.target import Compiled, Facts, Sends, Target, check_cluster


class Toy(Target):
    format = "a toy plan"

    def fits(self, chunks, call):
        return call.elements % chunks == 0

    def compile(self, cluster, schedule, call, lowering):
        program, chunks = schedule.expanded, schedule.collective.buffer_chunks
        return Compiled(self, cluster, schedule, {}, self.price(cluster, program), lambda: program, chunks)

    def price(self, cluster, program, launch="stream", queue_pairs=1):
        return replace(analyse_schedule(cluster, program), launch_us=3.0 * len(np.unique(program.moves.step)))

    def verify(self, program, cluster, size_bytes=None, same_bits=False):
        try:
            check_schedule(program)
        except VerificationError as error:
            return [Finding("data", str(error))]
        pairs = [(program.moves.src, program.moves.dst)]
        return check_cluster(cluster, program.collective.ranks, pairs) if cluster else []

    def describe(self, program):
        return Facts(program.collective.kind, program.collective.root, summary="one toy")

    def sends(self, cluster, program):
        moves, share = program.moves, np.full(len(program.moves), 1 / program.collective.buffer_chunks)
        return Sends(moves.step, moves.src, moves.dst, share, moves.reduces, program.symmetry)

    def write(self, program, stream):
        of = program.collective
        stream.write(f"toy {of.kind} {of.ranks} {of.split} {of.root}\n".encode())
        np.savetxt(stream, np.transpose(program.moves.columns), "%d")

    def recognize(self, file):
        return self.name if file.content.startswith(b"toy ") else None

    def read(self, file):
        head, *lines = file.content.decode().splitlines()
        _, kind, *numbers = head.split()
        moves = Moves.of(*np.loadtxt(lines, np.int64, ndmin=2).T)
        return Schedule.whole("toy", Collective(Kind(kind), *map(int, numbers)), moves)
