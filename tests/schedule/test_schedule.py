import json
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import synth
from synth import InputError, SynthError, VerificationError
from synth.collective import Collective
from synth.kinds import TUNED_KINDS, Kind
from synth.schedule import Moves, Schedule
from synth.schedule.checker import check_schedule
from synth.schedule.stored import encode_schedule, from_document, read_schedule, to_document
from synth.solve.routing.demand import anything_fits
from synth.solve.solver import Solver


@pytest.fixture(scope="module", params=TUNED_KINDS)
def compact(request):
    cluster = synth.cluster("ndv4", nodes=3, fabric="rail-only")
    schedule = next(Solver(cluster, request.param).schedules(1 << 28, anything_fits))
    assert schedule.symmetry.order == 24
    return schedule


def rows(moves):
    return sorted(zip(*(column.tolist() for column in moves.columns), strict=True))


def test_a_compact_schedule_is_as_right_as_its_expansion(compact):
    check_schedule(compact)
    check_schedule(compact.expanded)
    assert len(compact.expanded.moves) == 24 * len(compact.moves)
    assert compact.hops == compact.expanded.hops


def test_one_ranks_view_is_its_part_of_the_expansion(compact):
    moves = compact.expanded.moves
    assert rows(compact.sent_by(13)) == rows(moves[moves.src == 13])
    assert rows(compact.received_by(13)) == rows(moves[moves.dst == 13])
    assert rows(compact.by_sender) == rows(moves[moves.src == 0])


def test_dropping_repeating_or_redirecting_any_move_is_caught(compact):
    moves, everything = compact.moves, np.arange(len(compact.moves))
    for row in everything[::3]:
        elsewhere = np.where(everything == row, (moves.dst + 1) % 24, moves.dst)
        for damaged in (
            moves[everything != row],
            moves[np.append(everything, row)],
            replace(moves, dst=elsewhere),
        ):
            with pytest.raises(VerificationError):
                check_schedule(replace(compact, moves=damaged))


def test_a_contribution_summed_twice_is_caught():
    moves = Moves.of([0, 1, 2], [1, 1, 0], [0, 0, 1], 0, [True, True, False])
    with pytest.raises(VerificationError, match="twice"):
        check_schedule(Schedule.whole("", Collective(Kind.ALLREDUCE, 2), moves))


def test_sums_in_different_orders_are_caught():
    def exchange(*moves):
        return Schedule.whole("", Collective(Kind.ALLREDUCE, 4), Moves.join(moves))

    pairs = Moves.of(0, [0, 1, 2, 3], [1, 0, 3, 2], 0, True)
    check_schedule(exchange(pairs, Moves.of(1, [0, 1, 2, 3], [2, 3, 0, 1], 0, True)))
    # Rank 0 sums all four at once, and rank 1 adds its own to a sum of the rest.
    sums = Moves.of([0, 0, 0, 0, 0, 1], [1, 2, 3, 0, 3, 2], [0, 0, 0, 2, 2, 1], 0, True)
    with pytest.raises(VerificationError, match="different orders"):
        check_schedule(exchange(sums, Moves.of(2, 0, [2, 3], 0)))


def test_a_file_holds_the_schedule_as_it_was(compact, tmp_path):
    (tmp_path / "plan.json").write_bytes(b"\xef\xbb\xbf" + encode_schedule(compact))
    again = read_schedule(tmp_path / "plan.json")
    assert again.collective == compact.collective
    assert rows(again.expanded.moves) == rows(compact.expanded.moves)


def test_the_stored_format_still_opens():
    schedule = read_schedule(Path(__file__).parents[1] / "stored" / "schedule-1.json")
    check_schedule(schedule)
    assert (schedule.collective.kind, schedule.collective.ranks, schedule.hops) == (Kind.ALLREDUCE, 24, 4)


def test_the_stored_format_with_a_switch_still_opens():
    path = Path(__file__).parents[1] / "stored" / "schedule-2.json"
    check_schedule(schedule := read_schedule(path))
    assert schedule.moves.switched.all() and (schedule.collective.ranks, schedule.hops) == (4, 2)
    assert to_document(schedule)["format"] == json.loads(path.read_text())["format"] == 2


def test_a_later_format_is_refused(compact):
    with pytest.raises(InputError, match="Upgrade"):
        from_document(to_document(compact) | {"format": 4})


def test_damaged_files_end_in_a_verdict_or_a_clear_error(compact, tmp_path):
    draw, text, refused = random.Random(0), json.dumps(to_document(compact)), 0
    for _ in range(150):
        at = draw.randrange(len(text) if draw.random() < 0.5 else 160)
        noise = draw.choice(["", "0", "-1", "99999", "1048576", "[", '"', "null", "1e400", "9" * 30])
        (tmp_path / "plan.json").write_text(text[:at] + noise + text[at + draw.randrange(3) :])
        try:
            check_schedule(read_schedule(tmp_path / "plan.json"))
        except SynthError:
            refused += 1
    assert refused > 100
