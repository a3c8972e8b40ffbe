import gzip
import io
import random
import re
from dataclasses import replace

import numpy as np
import pytest

import synth
from synth.kinds import Kind
from synth.protocols import Protocol
from synth.targets.call import LoaderError
from synth.targets.msccl.limits import LIMITS
from synth.targets.msccl.matching import match
from synth.targets.msccl.reader import parse_program
from synth.targets.msccl.verifier import verify_program
from synth.targets.msccl.writer import write_program
from tests.targets.msccl.helpers import allpairs_allreduce, faults, pair, ring_allreduce, xml

RING = ring_allreduce(3)


def parse(text, target=None):
    return parse_program(text if isinstance(text, bytes) else text.encode(), "plan.xml", target)


def written(program):
    stream = io.BytesIO()
    write_program(program, stream)
    return stream.getvalue().decode()


def test_what_is_read_is_written_again():
    assert written(parse(RING)) == RING


def reverse_elements(text, name):
    elements = re.findall(rf" *<{name} .*?</{name}>\n", text, re.DOTALL)
    return re.sub(rf" *<{name} .*?</{name}>\n", lambda _: elements.pop(), text, flags=re.DOTALL)


@pytest.mark.parametrize(
    "text",
    [
        RING.replace("\n", "\r\n"),
        re.sub(r"\n *", "", RING),
        "<!-- a = b -->\n" + RING.replace("<tb", "<!-- <tb> --><tb"),
        RING.replace("/>", " />"),
        RING.replace("/>", "></step>"),
        RING.replace("<step ", '<step note="x"  '),
        re.sub(r'(s="\d+") (type="\w+")', r"\2 \1", RING),
        RING.replace("</tb>", '<copy from="0"><step/></copy></tb><copy/>'),
        reverse_elements(RING, "gpu"),
        re.sub(r"(?s)<gpu .*?</gpu>", lambda gpu: reverse_elements(gpu[0], "tb"), RING),
    ],
    ids=range(10),
)
def test_spellings_that_the_lexer_takes(text):
    assert written(parse(text)) == RING


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('<?xml version="1.0"?>\n' + RING, "line 1.*declaration"),
        (RING.encode("utf-8-sig"), "byte order mark"),
        (RING.encode("utf-16"), "UTF-16"),
        (RING.replace("    <tb", "\t<tb"), "line 3.*a tab"),
        ("<!--a=b-->" + RING, "first word"),
        (RING.replace('"Simple"', "'Simple'"), "single quotes"),
        (RING.replace(" proto", "\nproto"), "line break"),
        (RING.replace("proto=", "proto ="), "space beside"),
        (RING.replace(" proto", " " * 8 + "proto"), "16 attributes"),
        (RING.replace("test", "x" * 256), "255 characters"),
        (RING.replace("</tb>", "text</tb>"), "anything but elements"),
        (f"<plans>{RING}</plans>", "first element"),
        (RING.replace("/>", "><x/></step>", 1), "rank 0 block 0 step 0.*child"),
        (RING.replace('cnt="1"', 'cnt="01"', 1), "rank 0 block 0 step 0.*no plain decimal"),
        (RING.replace(str(1 << 30), "1MB"), "no plain decimal"),
        (RING.replace(' outofplace="0"', ""), "lacks outofplace"),
        (RING.replace(' hasdep="0"', "", 1), "lacks the attribute hasdep"),
        (RING.replace('hasdep="1"', 'hasdep="2"'), "hasdep='2'"),
        (RING.replace("Simple", "simple"), "proto='simple'"),
        (RING.replace("allreduce", "reduce_scatter"), "coll='reduce_scatter'"),
        (RING.replace('"rrs"', '"ra"'), "type='ra'"),
        (RING.replace('<tb id="1"', '<tb id="2"'), "rank 0 block 2.*gap"),
        (RING.replace('<gpu id="1"', '<gpu id="0"'), "twice"),
        (RING.replace('ngpus="3"', 'ngpus="4"'), "rank 3.*no <gpu>"),
        (RING.replace('ngpus="3"', 'ngpus="1025"'), "1 to 1024"),
        (RING.replace('<step s="1"', '<step s="0"'), "rank 0 block 0 step 1.*numbered 0"),
    ],
    ids=range(26),
)
def test_xml_that_the_runtime_refuses_is_a_fault(text, words):
    with pytest.raises(LoaderError, match=words):
        parse(text)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "holds no plan"),
        ('<?xml version="1.0"?><system/>', "holds no plan"),
        (RING[:500], "truncated"),
        (RING.removesuffix("</algo>\n"), "truncated"),
        ('<?xml version="1.0"?>' + RING[:500], "truncated"),
        (RING.replace("</tb>", "</gpu>", 1), "no start tag"),
        ('<!DOCTYPE algo [<!ENTITY a "b">]>' + RING.replace("test", "&a;"), "entities"),
        (RING.replace("test", "a&amp;b"), "entities"),
        (RING.replace("allreduce", "send"), "what it should compute"),
    ],
    ids=range(9),
)
def test_what_is_no_plain_xml_is_bad_input(text, words):
    with pytest.raises(synth.InputError, match=words):
        parse(text)


def test_each_runtime_gets_its_own_spelling():
    text = pair("reducescatter", 2, [(1, 1, 0, "s i{peer}; rrc i{me} >o0")], undeclared=True, maxBytes=99)
    legacy = written(replace(parse(text), target="msccl-legacy"))
    assert 'coll="reduce_scatter"' in legacy
    assert 'maxBytes="100"' in legacy
    again = parse(legacy)
    assert (again.target, again.kind, again.max_bytes) == ("msccl-legacy", Kind.REDUCESCATTER, 99)
    with pytest.raises(LoaderError, match="reduce_scatter"):
        parse(legacy, "msccl")


def test_the_legacy_loader_has_defaults():
    program = parse(
        ring_allreduce(2, outofplace=None, minBytes=None, maxBytes=None, inplace=0), "msccl-legacy"
    )
    assert (program.min_bytes, program.max_bytes, program.out_of_place) == (0, (128 << 20) - 1, True)
    assert "no size" in faults(ring_allreduce(2, maxBytes=0), "msccl-legacy")


def test_a_gather_is_bounded_by_one_share():
    program = parse(xml("gather", 1, [[(-1, 1, 0, "r >o1")], [(0, -1, 0, "s i0")]], minBytes=8, maxBytes=16))
    assert (program.min_bytes, program.max_bytes, program.buffer_length) == (16, 32, 2)
    assert 'minBytes="8" maxBytes="16"' in written(program)


def test_a_name_stays_text():
    program = replace(parse(RING), name='"><x a="&amp;\n\u00e9' + "y" * 300)
    assert parse(written(program)).name == "_x_a_amp_" + "y" * 54


def test_selection():
    program, limits = parse(ring_allreduce(3, minBytes=12, maxBytes=24)), LIMITS["msccl"]
    taken = [size for size in range(40) if not program.refusal(size, 2, in_place=True)]
    assert taken == [12, 18, 24]
    assert "out of place" in program.refusal(12, 2, in_place=False)
    assert LIMITS["msccl-legacy"].divides(Kind.ALLGATHER, 2, 4, 4, element_bytes=2)
    assert not limits.divides(Kind.ALLGATHER, 2, 4, 4, element_bytes=2)
    assert [limits.resident_blocks(n) for n in (108, 132)] == [108, 120]
    assert [limits.chunks_per_transfer(Protocol.LL, n) for n in (1, 16384, 16385)] == [71, 2, 1]


def test_matching():
    blocks = [(1, 0, 0, "s i0; s i0 !"), (0, 1, 0, "r >s0; r >s1 @0.0; r >s2")]
    matching = match(parse(pair("allreduce", 1, blocks)))
    assert matching.sender.tolist() == [-1, -1, 5, 6, -1, -1, -1, 0, 1, -1]
    assert matching.releaser.tolist() == [-1, -1, -1, 1, -1, -1, -1, -1, 6, -1]
    assert matching.downstream.tolist() == [3, -1, 1, -1]
    assert np.array_equal(matching.receiver[[0, 1, 5, 6]], [7, 8, 2, 3])


def test_mutated_files_end_in_a_verdict_or_an_error(tmp_path):
    draw, outcomes = random.Random(0), set()
    pieces = [
        b"<",
        b">",
        b'"',
        b"&",
        b"\0",
        b"\xff",
        b"-",
        b"9" * 9,
        b"9" * 30,
        b"<tb>",
        b"<!--",
        b"0",
        b"7",
        b"",
    ]
    for _ in range(600):
        content = bytearray(draw.choice([RING, allpairs_allreduce(2)]).encode())
        for _ in range(draw.randint(1, 2)):
            at = draw.choice([found.start() for found in re.finditer(rb"\d|<", content)])
            content[at : at + draw.choice([0, 1, 1, 1, 40])] = draw.choice(pieces)
        try:
            outcomes.add(bool(verify_program(parse(bytes(content), draw.choice(list(LIMITS))))))
        except synth.SynthError as error:
            outcomes.add(type(error))
    assert outcomes == {True, False, LoaderError, synth.InputError}
    (tmp_path / "cut.gz").write_bytes(gzip.compress(RING.encode())[:-9])
    with pytest.raises(synth.InputError, match="truncated"):
        synth.verify(tmp_path / "cut.gz")
