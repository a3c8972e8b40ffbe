import random
import re

import pytest

from synth.errors import SynthError
from synth.targets.msccl.verifier import ordering
from tests.targets.msccl.helpers import (
    allpairs_allreduce,
    damage,
    faults,
    findings,
    pair,
    ring_allreduce,
    round_trip_allreduce,
    xml,
)

EXCHANGE = (1, 1, 0, "s o{me}; r >o{peer}")
OUT_OF_PLACE = {"inplace": 0, "outofplace": 1}


def allgather(*blocks, **header):
    """A sound allgather in block 0, and further blocks that play with scratch."""
    return pair("allgather", 2, [EXCHANGE, *blocks], **header)


def local(steps):
    return 0, 0, 0, steps


@pytest.mark.parametrize("make", [ring_allreduce, allpairs_allreduce, round_trip_allreduce])
@pytest.mark.parametrize("ranks", [2, 3, 5])
@pytest.mark.parametrize("protocol", ["Simple", "LL"])
def test_sound_plans_pass(make, ranks, protocol):
    assert not faults(make(ranks, proto=protocol), same_bits=True)


@pytest.mark.parametrize(
    ("text", "target", "words"),
    [
        (allgather(nchannels=33), "msccl", "33 channels; the limit is 32"),
        (allgather(inplace=0), "msccl", "neither"),
        (allgather(minBytes=3, maxBytes=3), "msccl", "no size"),
        (allgather(proto="LL", maxBytes=(4 << 30) + 2), "msccl", "above 4 GiB.*65536 iterations"),
        (pair("allgather", 3, [EXCHANGE]), "msccl", "cannot be shared"),
        (pair("allreduce", 40000, [EXCHANGE]), "msccl", "32767"),
        (xml("allreduce", 1, [[]]), "msccl", "no thread block"),
        (allgather(*[local("")] * 64), "rccl", "65 thread blocks; the limit of rccl is 64"),
        (allgather(*[local("")] * 200), "msccl", "201 thread blocks"),
        (allgather(local("cpy o{me} >s0;" * 65)), "msccl", "block 1: 65 steps; the limit is 64"),
        (allgather(*[local("cpy o{me} >s0;" * 63)] * 64), "msccl", "4102 elements.*4095"),
        (allgather((1, 1, 4, "")), "msccl", "chan=4 is not below"),
        (allgather((1, 1, 0, "")), "msccl", "share one connection"),
        (allgather().replace('send="1"', 'send="0"'), "msccl", "send is no other rank"),
        (
            xml("allreduce", 1, [[(p, -1, 0, "") for p in range(1, 34)]] + [[local("")]] * 33),
            "msccl",
            "send peers.*32",
        ),
        (ring_allreduce(3), "rccl", "rank 0 block 0 step 1: rccl cannot run a step of type rrs"),
        (ring_allreduce(2, 72), "msccl", "cnt=72"),
        (allgather(local("s o0")), "msccl", "no send peer"),
        (allgather(local("cpy o1 >s0 x2")), "msccl", "srcoff and cnt reach outside"),
        (allgather(local("cpy o{me} >s64")), "msccl", "dstoff and cnt reach outside"),
        (allgather(undeclared=True), "msccl", "declares"),
        (allgather(), "msccl-legacy", "needs i_chunks 0 or 1"),
        (allgather(local("cpy o{me} >s0 @200.0")), "msccl", "depid does not fit"),
        (allgather(local("nop; cpy o{me} >s0")), "msccl", "nop that waits for nothing"),
        (allgather(local("nop @0.1; cpy o{me} >s0")), "msccl", "step 1: the step after a nop"),
        (allgather(local("cpy o{me} >s0 @0.1")), "msccl", "block 0 step 1, which never signals"),
        (allgather(local("cpy o{me} >s0 @7.0")), "msccl", "never signals"),
        (allgather(local("re s0 >s4; re s1 >s4 x2")), "msccl", "step 1: it is fused.*cnt differs"),
        (allgather(local("re s0 >s4;" * 16)), "msccl", "step 15: too many re steps"),
        (allgather((1, 0, 1, "")), "msccl", "no block of rank 1 receives"),
        (allgather((1, 1, 1, "s o{me}")), "msccl", "never receives"),
        (allgather((1, 1, 1, "r >s0")), "msccl", "never sends"),
        (
            allgather((1, 1, 1, "s o0 x2; r >s0")),
            "msccl",
            "receives cnt=1, but rank 1 block 1 step 0 sends cnt=2",
        ),
    ],
    ids=range(33),
)
def test_limits_and_matching(text, target, words):
    assert re.search(words, faults(text, target))


def test_the_limits_themselves_work():
    assert not faults(allgather(local("cpy o{me} >s0;" * 64), nchannels=32))
    assert not faults(
        allgather(local("cpy o{me} >s0; cpy s0 >s1;" + "re s0 >s1;" * 14 + "re s0 >s1 !; re s0 >s1"))
    )
    assert not faults(ring_allreduce(2, 71, maxBytes=1 << 20))


@pytest.mark.parametrize(
    ("blocks", "multiprocessors", "runs"),
    [(108, 108, True), (109, 108, False), (120, 132, True), (124, 132, False), (131, 132, True)],
)
def test_all_blocks_must_be_resident(blocks, multiprocessors, runs):
    assert runs != bool(faults(allgather(*[local("")] * (blocks - 1)), multiprocessors=multiprocessors))


@pytest.mark.parametrize(("protocol", "depth"), [("Simple", 2), ("LL", 8), ("LL128", 8)])
def test_a_connection_holds_so_many_transfers(protocol, depth):
    def plan(sends):
        return allgather((1, 1, 1, "s o{me};" * sends + "r >s0;" * sends), proto=protocol)

    assert not faults(plan(depth))
    assert f"block 1 step {depth}: hangs at every size: it has filled" in faults(plan(depth + 1))


def test_a_hang_depends_on_the_size():
    text = ring_allreduce(2, 3)
    assert "hangs above 6 MiB (6291456 bytes; among powers of two, from 8 MiB)" in faults(text)
    assert not faults(text, size_bytes=6 << 20)
    assert "deadlock" in faults(text, size_bytes=(6 << 20) + 6)
    assert not faults(ring_allreduce(2, 3, maxBytes=6 << 20))
    assert "deadlock" in faults(ring_allreduce(2, 3, maxBytes=0))


def test_a_cycle_of_waits_is_named_and_not_its_victims():
    text = allgather(
        local("cpy o{me} >s0 @2.0"), local("cpy o{me} >s1 @3.0 !"), local("cpy o{me} >s2 @2.0 !")
    )
    assert re.fullmatch(
        r"deadlock: rank 0 block 2 step 0: hangs at every size.*block 3 step 0\.", faults(text)
    )
    assert "expects a message" in faults(pair("allgather", 2, [(1, 1, 0, "r >o{peer}; s o{me}")]))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("cpy o{me} >s0 !", "cpy s0 >s1"),
        ("cpy o{me} >s0 !", "cpy o{me} >s0"),
        ("cpy o{me} >s0; cpy s0 >s1 !", "cpy o{me} >s2; cpy s2 >s2; cpy o{me} >s0"),
    ],
)
def test_two_blocks_need_a_wait(first, second):
    wait = f" @1.{first.count(';')}"
    assert "race: rank" in faults(allgather(local(first), local(second)))
    assert not faults(allgather(local(first), local(second + wait)))
    assert not faults(allgather(local(first), local(second + " @3.0"), local(f"cpy o{{me}} >s9{wait} !")))
    assert "race" in faults(allgather(local(first), local(second + " @3.0"), local("cpy o{me} >s9 !")))


@pytest.mark.parametrize("clock_bytes", [1, 1 << 20])
def test_messages_order_steps(monkeypatch, clock_bytes):
    monkeypatch.setattr(ordering, "_CLOCK_BYTES", clock_bytes)
    writers = [local(f"cpy o{{me}} >s{k} !") for k in range(12)]

    def ordered(awaited):
        waits = "".join(f"nop @{k}.0;" for k in range(2, awaited + 1))
        out, back = (1, 0, 1, waits + "s o{me} @1.0"), (0, 1, 2, "r >s21; cpy s0 >s30 x12")
        return allgather(*writers, out, (0, 1, 1, "r >s20 !"), (1, 0, 2, "s s20 @14.0"), back)

    assert not faults(ordered(12))
    assert "block 16 step 1: it reads s[11], which rank 0 block 12 step 0 writes" in faults(ordered(11))


def echo(first, last, **header):
    """Rank 0 sends, rank 1 forwards, and another block of rank 0 receives."""
    zero = [(1, -1, 1, f"cpy i0 >s0; cpy i0 >s1; cpy i0 >s2; {first}"), (-1, 1, 1, last), (1, -1, 0, "s i0")]
    count = re.search(r"( x\d)?$", first)[0]
    return xml("broadcast", 1, [zero, [(0, 0, 1, f"rcs >s0{count}"), (-1, 0, 0, "r >o0")]], **header)


def test_a_message_orders_its_two_ends_chunk_by_chunk():
    assert not faults(echo("s s0 x2", "r >s0 x2"))
    assert "ranges are shifted" in faults(echo("s s0 x2", "r >s1 x2"))


def test_ll_reads_the_local_operand_before_the_message():
    assert not faults(echo("s s0", "rrc s2 >s3"))
    assert "before its message arrives" in faults(echo("s s0", "rrc s2 >s3", proto="LL"))


def test_under_rccl_ll_a_sends_signal_does_not_free_its_source():
    def plan(sender, wait, protocol="LL"):
        blocks = (1, 0, 1, "cpy o{me} >s0;" + sender), (0, 1, 1, "r >s1"), local("cpy o{me} >s0 " + wait)
        return allgather(*blocks, proto=protocol)

    assert "does not prove" in faults(plan("s s0 !", "@1.1"), "rccl")
    assert "does not prove" in faults(plan("s s0 !; cpy o{me} >s5", "@1.1"), "rccl")
    assert not faults(plan("s s0; cpy o{me} >s5 !", "@1.2"), "rccl")
    assert not faults(plan("s s0 !", "@1.1", "Simple"), "rccl")
    assert not faults(plan("s s0 !", "@1.1"), "msccl")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            pair("allreduce", 1, [(1, 1, 0, "s i0; r >s0; re s0 >o0; re s0 >o0")]),
            "step 3.*of rank 1 summed twice",
        ),
        (pair("allreduce", 1, [(1, 1, 0, "s i0; r >o0")]), "holds only input chunk 0 of rank 1"),
        (
            ring_allreduce(3).replace(
                '"rrs" srcbuf="i" srcoff="2" dstbuf="o" dstoff="-1"',
                '"rcs" srcbuf="i" srcoff="2" dstbuf="s" dstoff="0"',
            ),
            "lacks input chunk 2 of rank 0",
        ),
        (pair("allgather", 2, [(1, 1, 0, "s o{me}; r >s0")]), "rank 0: no step writes output chunk 1"),
        (pair("alltoall", 2, [(1, 1, 0, "s i{me}; r >o{peer}")]), "holds input chunk 1 of rank 1 instead"),
        (allgather(local("cpy s3 >s4")), r"block 1 step 0: it reads s\[3\], which nothing has written"),
        (
            allgather(local("cpy o{me} >s0; cpy s0 >s1; cpy s0 >s1 x2")),
            "step 2: its src and dst partly overlap",
        ),
        (pair("allreduce", 1, [(1, 1, 0, "s i0; rrc i0 >i0; cpy i0 >o0")], **OUT_OF_PLACE), "caller's input"),
        (allgather(outofplace=1), "out of place, it reads o"),
    ],
    ids=range(9),
)
def test_wrong_data(text, words):
    assert re.search(words, faults(text))


@pytest.mark.parametrize("root", [0, 1])
@pytest.mark.parametrize(
    ("coll", "at_root", "elsewhere"),
    [
        ("broadcast", "s i0; cpy i0 >o0", "r >o0"),
        ("reduce", "rrc i0 >o0", "s i0"),
        ("gather", "r >o{other}; cpy i0 >o{root}", "s i0"),
        ("scatter", "s i{other}; cpy i{root} >o0", "r >o0"),
    ],
)
def test_the_root_is_inferred(coll, at_root, elsewhere, root):
    def plan(steps, **header):
        gpus = [
            [(1 - root, 1 - root, 0, steps.format(root=root, other=1 - root))],
            [(root, root, 0, elsewhere)],
        ]
        return xml(coll, 1, gpus[:: 1 - 2 * root], outofplace=1, **header)

    assert not faults(plan(at_root), "rccl" if coll != "reduce" else "msccl")
    assert any("ignores the call's root" in finding.message for finding in findings(plan(at_root)))
    assert "data" in faults(plan(at_root, root=1 - root))
    assert "data" in faults(plan(at_root.split(";")[0].replace("rrc", "r")))


def test_only_the_root_has_the_large_buffer():
    text = xml("gather", 1, [[(-1, 1, 0, "r >o1")], [(0, -1, 0, "cpy i0 >o0; s o0")]])
    assert "rank 1 block 0 step 0: it uses a buffer that only the root, rank 0, has" in faults(text)


def one_shot(sums, protocol="LL"):
    """Each of three ranks gets all inputs into s0, s1 and s2, and sums them itself."""
    gpus = []
    for rank in range(3):
        steps = "; ".join([f"cpy i0 >s{rank}", "nop @1.1", "cpy s0 >s0 @2.1", sums(rank)])
        gpus.append([(-1, -1, 0, steps), *((p, p, 0, f"s i0; r >s{p} !") for p in range(3) if p != rank)])
    return xml("allreduce", 1, gpus, proto=protocol)


def test_the_order_of_sums():
    def rotated(rank):
        return f"re s{(rank + 1) % 3} >o0; re s{(rank + 2) % 3} >o0"

    def swapped(rank):
        return f"cpy s{rank % 2} >o0; re s{1 - rank % 2} >o0; re s2 >o0"

    assert [finding.warning for finding in findings(one_shot(rotated))] == [True]
    assert "order of sums: rank 1 block 0 step 4" in faults(one_shot(rotated), same_bits=True)
    assert not findings(one_shot(swapped))
    assert "order of sums" in faults(one_shot(swapped, "Simple"), same_bits=True)
    assert not findings(one_shot(lambda rank: swapped(rank).replace("; re s2", " !; re s2"), "Simple"))


@pytest.mark.parametrize(("earlier", "differs"), [(14, False), (15, True), (16, False)])
def test_the_loader_regroups_a_sum_at_the_16th_re_of_a_block(earlier, differs):
    def sums(rank):
        return "cpy s0 >s3; " + "re s0 >s3 !; " * earlier * (rank == 1) + "cpy s0 >o0; re s1 >o0; re s2 >o0"

    assert ("order of sums: rank 1" in faults(one_shot(sums, "Simple"), same_bits=True)) == differs
    assert not findings(one_shot(sums, "LL"))


def test_ranks_must_end_their_groups_of_sums_alike():
    def sums(rank):
        ends = " !" * (rank == 1)
        return f"cpy s0 >o0; re s1 >o0; re s2 >o0{ends}; re s3 >o0; re s4 >o0"

    gpus = []
    for rank in range(5):
        peers = [peer for peer in range(5) if peer != rank]
        steps = f"cpy i0 >s{rank}; nop @1.1; nop @2.1; nop @3.1; cpy s0 >s0 @4.1; {sums(rank)}"
        gpus.append([(-1, -1, 0, steps), *((p, p, 0, f"s i0; r >s{p} !") for p in peers)])
    assert "order of sums: rank 1" in faults(xml("allreduce", 1, gpus), same_bits=True)


@pytest.mark.parametrize(("min_bytes", "differs"), [(0, True), (1 << 20, False)])
def test_a_short_pass_adds_in_another_order_than_a_long_one(min_bytes, differs):
    whole = "re s2 >o0 x2; re s4 >o0 x2"
    halves = "re s2 >o0; re s4 >o0; re s3 >o1; re s5 >o1"
    gpus = []
    for rank in range(3):
        steps = f"cpy i0 >s{2 * rank} x2; nop @1.1; cpy s0 >o0 x2 @2.1; {halves if rank else whole}"
        talks = [(p, p, 0, f"s i0 x2; r >s{2 * p} x2 !") for p in range(3) if p != rank]
        gpus.append([(-1, -1, 0, steps), *talks])
    text = xml("allreduce", 2, gpus, minBytes=min_bytes)
    assert [finding.check for finding in findings(text)] == ["order of sums"] * differs


@pytest.mark.parametrize(
    "text", [ring_allreduce(3), allpairs_allreduce(3), round_trip_allreduce(3)], ids=range(3)
)
def test_every_step_and_every_wait_is_needed(text):
    for wait in re.finditer(r'depid="\d+"', text):
        assert faults(text[: wait.start()] + 'depid="-1"' + text[wait.end() :])
    for step in re.finditer(r'type="(?!nop)\w+"', text):
        assert faults(text[: step.start()] + 'type="cpy"' + text[step.end() :]) or "cpy" in step[0]


def test_damaged_plans_are_rejected_unless_the_damage_is_idle():
    draw, checks, passed = random.Random(1), set(), 0
    for _ in range(300):
        text = damage(draw.choice([ring_allreduce, allpairs_allreduce, round_trip_allreduce])(3), draw)
        try:
            found = [finding for finding in findings(text) if not finding.warning]
        except SynthError:
            continue
        checks |= {finding.check for finding in found}
        passed += not found
    assert checks >= {"limit", "bounds", "wait", "matching", "deadlock", "race", "data"}
    assert passed < 75
