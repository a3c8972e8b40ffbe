"""Times that can be worked out by hand."""

import pytest

import synth
from synth.kinds import Kind
from synth.targets.onesided.formula import Constants, Formula
from synth.targets.onesided.lowering import Parameters, lower
from tests.targets.onesided.helpers import ANYTHING, two_shot

H100 = synth.cluster("dgx-h100")
CONSTANTS = Constants(start_us=3, op_us=0.5, signal_us=1, block_share=1)
GIB = 1 << 30


def formula(schedule, **parameters):
    return Formula(H100, lower(schedule, ANYTHING, Parameters(**parameters), True), CONSTANTS, "graph")


def link_us(volume, efficiency="nvlink.efficiency"):
    return volume * GIB / (450e3 * H100.constant(efficiency))


def test_a_tiny_allgather_is_a_write_a_hop_and_seven_unpackings():
    hop_us = H100.constant("nvlink.hop_us") + 2 * H100.constant("nvlink.latency_us")
    time_us = formula(two_shot(8, kind=Kind.ALLGATHER), packets=True).time_us(0, 1)
    assert time_us == pytest.approx(3 + H100.constant("launch.block_us") + 0.5 + hop_us + 7 * 0.5)


def test_a_pipeline_hides_its_copies_behind_the_links():
    assert formula(two_shot(8)).time_us(GIB, 64) > 1.1 * link_us(1.75)
    assert formula(two_shot(8), pipelined=True, slots=2).time_us(GIB, 32, 1 << 17) == pytest.approx(
        link_us(1.75), rel=0.02
    )


def test_a_second_slot_lets_stages_overlap():
    one, two = (
        formula(two_shot(8), pipelined=True, slots=slots).time_us(GIB, 32, 1 << 17) for slots in (1, 2)
    )
    assert one > 1.01 * two


def test_the_switch_takes_each_operand_once_and_packets_take_twice_the_bytes():
    time_us = formula(two_shot(8, True), pipelined=True, slots=2).time_us(GIB, 32, 1 << 17)
    assert time_us == pytest.approx(link_us(1.125, "nccl.nvls_efficiency"), rel=0.03)
    assert formula(two_shot(8), packets=True).time_us(GIB, 128) > link_us(3.5)
