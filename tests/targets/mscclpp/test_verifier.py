import json
import random
import re

import pytest

import synth
from synth.targets.mscclpp.program import plan_from_document
from synth.targets.registry import target_for
from tests.targets.mscclpp.helpers import H100, faults, findings, pair, without_each

HANDSHAKE = "signal; wait; nop;"
ARRIVAL = "wait; nop; copy s1 >o{peer}; copy i0 >o{me}"
MEMORY = HANDSHAKE + "put i0 >S1; nop; signal;" + ARRIVAL
PORT = HANDSHAKE + "copy i0 >s0; nop; pwsf s0 >S1;" + ARRIVAL
DIRECT = HANDSHAKE + "put i0 >O{me}; nop; signal; wait; copy i0 >o{me}"


def port(ops, **header):
    return pair(ops, channel="port", **header)


@pytest.mark.parametrize(
    "plan",
    [
        pair(MEMORY, reuse_resources=True),
        pair(MEMORY.replace("signal; wait", "rlxsignal; rlxwait", 1)),
        port(PORT),
        port(PORT.replace("pwsf", "pws")),
        port(PORT.replace("pwsf s0 >S1", "put s0 >S1; signal")),
        port(PORT.replace("pwsf s0 >S1", "pws s0 >S1; flush >s0; nop; copy i0 >s0")),
        pair(DIRECT),
        pair(
            "copy i0 >s{me}; nop; signal; wait; nop; get S{peer} >o{peer}; copy i0 >o{me}; nop; signal; wait"
        ),
        pair("signal; wait; nop; rre i0 I0 >o0; nop; signal; wait", collective="allreduce"),
        pair(
            MEMORY.replace("copy i0 >o{me}", "copy i0 >s2; nop; sem_release"),
            "sem_acquire; nop; copy s2 >o{me}",
        ),
        pair(MEMORY.replace("copy i0 >o{me}", "copy i0 >s2; barrier"), "barrier; copy s2 >o{me}"),
    ],
)
def test_sound_plans_pass(plan):
    assert not faults(plan)


@pytest.mark.parametrize(
    ("plan", "words"),
    [
        (pair(MEMORY.removeprefix(HANDSHAKE)), "race.*writes s.1:2. of rank.*in the call before"),
        (pair(DIRECT.removeprefix(HANDSHAKE)), "race.*before its call begins"),
        (pair(DIRECT.replace("nop; signal; wait;", "")), "race.*after its call ends"),
        (pair(MEMORY.replace(">S1; nop", ">S1")), "race"),
        (pair(MEMORY.replace("nop; signal", "nop; rlxsignal")), "race"),
        (pair(MEMORY.replace("wait; nop; copy", "wait; copy")), "race: rank . block 0 step 7"),
        (port(PORT.replace("pwsf s0 >S1", "pws s0 >S1; nop; copy i0 >s0")), "race.*writes s.0:1"),
        (port(PORT.replace("pwsf s0 >S1", "pws s0 >S1; flush; nop; copy i0 >s0")), "race"),
        (
            port("copy i0 >s0;" + PORT.replace("pwsf", "pws").replace("copy i0 >s0;", "")),
            "in the call before",
        ),
        (pair(MEMORY.replace("copy i0 >o{me}", "copy i0 >s2"), "copy s2 >o{me}"), "race"),
        (pair(MEMORY + "; signal"), "3 signals and 2 waits.*next call"),
        (pair(MEMORY + "; wait"), "never ends"),
        (pair(MEMORY + "; signal", "wait"), "two blocks wait"),
        (pair(MEMORY.replace("signal; wait", "wait; signal", 1)), "deadlock: rank 0 block 0 step 0"),
        (pair(MEMORY.replace("put", "pws")), "sends no signal"),
        (pair(HANDSHAKE + "copy i0 >s0; nop; put i0 s0 >S1 >S2"), "first one's buffer"),
        (pair("get S0 >o1"), "swaps"),
        (port("rre i0 S0 >o1"), "memory channels only"),
        (pair("jump"), "no operation 'jump'"),
        (pair("copy i0 >s4"), "out of bounds"),
        (pair("nop;" * 64 + "nop"), "65 operations in a block; the limit is 64"),
        (pair("re" + " s0" * 11 + " >o0"), "11 sources"),
        (pair(MEMORY, max_message_size=1 << 31), "bytes in a buffer"),
        (pair(MEMORY, max_message_size=1 << 26, reuse_resources=True), "scratch under reuse_resources"),
        (pair(MEMORY, min_message_size=33, max_message_size=63), "multiple of 32"),
        (pair(MEMORY, use_double_scratch_buffer=True), "only packet operations"),
        (pair(DIRECT, reuse_resources=True), "must be in scratch"),
        (port(HANDSHAKE + "pwsf i0 >O{me}; wait", inplace=True), "cannot name i"),
        (pair(MEMORY.replace("copy s1", "copy s3")), "reads s.3. of rank ., which this call has not written"),
        (pair(MEMORY.replace("copy s1", "copy i0")), "holds input chunk 0 of rank 0 instead"),
        (pair(MEMORY + "; nop; copy s1 >i0"), "caller's input"),
        (
            pair(
                MEMORY.replace("copy s1 >o{peer}; copy i0 >o{me}", "re i0 s1 s1 >o0"), collective="allreduce"
            ),
            "twice",
        ),
    ],
)
def test_faults(plan, words):
    assert re.search(words, faults(plan))


def test_several_blocks_signal_in_any_order():
    producers = "copy i0 >s2; nop; sem_release", "nop; sem_release"
    early = MEMORY.replace("copy i0 >o{me}", "sem_acquire; nop; copy s2 >o{me}; sem_acquire")
    assert "race" in faults(pair(early, *producers))
    assert not faults(
        pair(MEMORY.replace("copy i0 >o{me}", "sem_acquire; sem_acquire; nop; copy s2 >o{me}"), *producers)
    )


def test_blocks_must_be_resident():
    assert "133 thread blocks; the limit is 132" in faults(pair(MEMORY, *["nop"] * 132), cluster=H100)


@pytest.mark.parametrize("plan", [pair(DIRECT), port(HANDSHAKE + "pwsf i0 >S1;" + ARRIVAL)])
def test_addresses_outside_scratch_are_a_warning(plan):
    assert any(f.warning and "caching allocator" in f.message for f in findings(plan))


def test_what_cannot_be_checked_is_not_passed():
    with pytest.raises(synth.InputError, match="cannot check"):
        findings(port("ppkt s0 >S0"))


def test_published_plans_pass_and_need_every_wait(corpus):
    files = list(corpus.glob("plans/mscclpp/*.json"))
    assert len(files) == 3
    for file in files:
        assert synth.verify(file)
        assert all(map(faults, without_each(json.loads(file.read_text()), "wait", "signal")))


def test_mutated_files_end_in_a_verdict_or_an_error():
    draw, outcomes, cluster = random.Random(0), set(), synth.cluster("ring:2")
    words = [
        "0",
        "1",
        "2",
        "-1",
        str(1 << 31),
        str(1 << 70),
        "null",
        "[]",
        '"s"',
        '"port"',
        '"get"',
        '"barrier"',
    ]
    for _ in range(600):
        text = json.dumps(draw.choice([pair(MEMORY, "sem_release; sem_acquire"), port(PORT)]))
        for _ in range(draw.randint(1, 2)):
            value = draw.choice(list(re.finditer(r'(?<=: )"\w+"|\b\d+\b|\[[\d, ]*\]', text)))
            text = text[: value.start()] + draw.choice(words) + text[value.end() :]
        try:
            outcomes.add(bool(faults(json.loads(text))))
            target_for("mscclpp").price(cluster, plan_from_document(json.loads(text), "plan.json"))
        except synth.SynthError as error:
            outcomes.add(error.exit_status + 1)
    assert outcomes == {False, True, 2, 3}
