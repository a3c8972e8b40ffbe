import gzip
import json
import pickle
import random
from pathlib import Path

import pytest

import synth
from synth.importers.traces import profiler
from tests.importers.helpers import mutated
from tests.jobs.helpers import loaded, saved, summary


def event(name, category, start, duration=1.0, **arguments):
    return {"ph": "X", "cat": category, "name": name, "ts": start, "dur": duration, "args": arguments}


def call(name, ranks, elements, start, duration=10.0, **more):
    """As the profiler has it: an operator and a kernel."""
    counts = elements if isinstance(elements, tuple) else (elements, elements)
    arguments = {"Collective name": name, "In msg nelems": counts[0], "Out msg nelems": counts[1]}
    arguments |= {"dtype": "BFloat16", "Group size": len(ranks), "Process Group Ranks": str(ranks), **more}
    return [
        event("record_param_comms", "cpu_op", start, **arguments),
        event("ncclDevKernel_Generic", "kernel", start + 1, duration, **arguments),
    ]


def profile(rank, world_size, events):
    return {
        "schemaVersion": 1,
        "distributedInfo": {"rank": rank, "world_size": world_size},
        "traceEvents": events,
    }


def dump(groups, *entries):
    keys = "profiling_name", "process_group", "input_sizes", "output_sizes", "duration_ms"
    types = {"input_dtypes": ["Float"], "output_dtypes": ["Float"]}
    return {
        "pg_config": {name: {"ranks": str(ranks)} for name, ranks in groups.items()},
        "entries": [dict(zip(keys, entry, strict=False)) | types for entry in entries],
    }


def log_line(name, count, ranks, peer=0, op=0, pid=7):
    return (
        f"n1:{pid}:{pid} [0] NCCL INFO {name}: opCount {op:x} sendbuff 0x7f00 recvbuff (nil) count {count} "
        f"datatype 9 op 0 root {peer} comm 0x{ranks:x}0 [nranks={ranks}] stream 0x55\n"
    )


STEPS = [event(f"ProfilerStep#{n}", "user_annotation", 1000 * n, 990) for n in (1, 2, 3)]
PROFILE = profile(
    0,
    8,
    [
        *STEPS,
        *call("allreduce", [0, 1], 99, 500),  # before the first step
        *call("wait", [], 0, 1100),
        *(
            e
            for t in (1100, 1200, 2100, 2200)
            for e in call("_allgather_base", [0, 2, 4, 6], (8, 32), t, t / 100)
        ),
        event("gemm", "kernel", 1100, 6),
    ],
)
DUMP = dump(
    {"0": [0, 1, 2, 3], "1": [0, 2]},
    ("nccl:_reduce_scatter_base", ("1", "dp"), [[4, 8]], [[2, 8]], 0.5),
    ("nccl:send 0->1", ("0", ""), [[5]], [[5]]),
    ("nccl:recv 0<-1", ("0", ""), [[5]], [[5]]),
    ("nccl:coalesced", ("0", ""), [], []),
)
LOG = "n1:7:7 [0] NCCL INFO Bootstrap: Using eth0\n" + "".join(
    [log_line("AllGather", 100, 8), log_line("AllReduce", 50, 4), log_line("AllReduce", 50, 4, pid=8)] * 2
    + [log_line(name, 10, 4, peer, op=3) for peer in range(4) for name in ("Send", "Recv")]
)
RECORD = {
    "format": 1,
    "world_size": 4,
    "steps": 3,
    "calls": [
        {"collective": "allgather", "ranks": [0, 2], "size_bytes": 1024, "dtype": "float32", "count": 12}
    ],
}


def test_a_profile_gives_each_call_once_for_each_step_that_has_any(tmp_path):
    job = loaded(saved(tmp_path / "t.json", PROFILE))
    assert summary(job) == {("allgather", 4, 64): 2}
    assert job.calls[0].groups.tolist() == [[0, 2, 4, 6], [1, 3, 5, 7]]
    assert (job.calls[0].measured_us[0], job.calls[0].quickest_us[0]) == (16.5, 11)
    assert job.overlap == pytest.approx(5 / (10 + 10 + 1 + 12 + 21 + 22))
    assert "Ranks without a trace" in job.assumptions[0]


def test_a_list_of_ranks_that_is_cut_short_is_completed(tmp_path):
    short = {"Process Group Ranks": "[0, 2, 4, ..., 126]", "Process Group Name": "1", "Group size": 64}
    events = call("allreduce", [0], 8, 0, **short, **{"Global rank start": 0, "Global rank stride": 2})
    job = loaded(saved(tmp_path / "t.json", profile(0, 128, events)))
    assert job.calls[0].groups.tolist() == [list(range(0, 128, 2)), list(range(1, 128, 2))]
    assert "Nothing marks the steps" in job.assumptions[0]


def test_the_optimizer_marks_steps_where_the_profiler_does_not(tmp_path):
    events = [event("Optimizer.step#AdamW.step", "user_annotation", t) for t in (100, 200)]
    events += [e for t in (10, 20, 110, 120) for e in call("allreduce", [0, 1], 8, t)]
    path = saved(tmp_path / "t.json", profile(0, 2, events))
    assert summary(loaded(path)) == {("allreduce", 2, 16): 2}
    assert summary(loaded(path, steps=8)) == {("allreduce", 2, 16): 0.5}


def test_a_folder_gives_each_groups_time_from_the_rank_that_came_last(tmp_path):
    for rank, duration in enumerate((900, 100, 300, 700)):
        group = [rank // 2 * 2, rank // 2 * 2 + 1]
        saved(
            tmp_path / f"{rank}.json",
            profile(rank, 4, [*STEPS, *call("allreduce", group, 8, 1100, duration)]),
        )
    (tmp_path / "notes.txt").write_text("from Tuesday's run")
    job = loaded(tmp_path)
    assert (job.calls[0].measured_us.tolist(), job.assumptions) == ([100, 300], ())


def test_a_group_that_is_far_slower_than_its_links_is_named(tmp_path):
    for rank in range(16):
        duration = 40_000 if rank % 8 == 3 else 2_000
        events = call("allreduce", [rank % 8, rank % 8 + 8], 1 << 25, 1100, duration)
        saved(tmp_path / f"{rank}.json", profile(rank, 16, [*STEPS, *events]))
    found = synth.job("ndv5", tmp_path, target="nccl")
    (slow,) = [sentence for sentence in found.advice if "far slower" in sentence]
    assert "ranks 3, 11 on node[0-1]" in slow and found.calls[0].measured_us == 40_000


@pytest.mark.parametrize("encode", [pickle.dumps, lambda document: json.dumps(document).encode()])
def test_a_dump_reads_as_a_pickle_and_as_json(tmp_path, encode):
    (tmp_path / "dump_0").write_bytes(encode(DUMP))
    job = loaded(tmp_path / "dump_0")
    assert summary(job) == {("reducescatter", 2, 128): 1, ("sendrecv", 2, 20): 1}
    assert [each.groups.tolist() for each in job.calls] == [[[0, 2], [1, 3]], [[0, 1], [2, 3]]]
    assert job.calls[0].measured_us[0] == 500


def test_a_dump_says_that_it_leaves_out_a_call_of_unknown_name(tmp_path):
    entries = [*DUMP["entries"], DUMP["entries"][0] | {"profiling_name": "nccl:shuffle"}]
    known, more = (loaded(saved(tmp_path / "d.json", each)) for each in (DUMP, DUMP | {"entries": entries}))
    assert summary(more) == summary(known) and more.assumptions[1:] == known.assumptions
    assert "'nccl:shuffle'" in more.assumptions[0]


def test_a_pickle_runs_no_code(tmp_path):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (tmp_path / "dump_0").write_bytes(pickle.dumps(DUMP | {"more": MakesAFile()}))
    with pytest.raises(synth.InputError, match="only plain data"):
        loaded(tmp_path / "dump_0")
    assert not (tmp_path / "ran").exists()


def test_a_log_counts_one_process_and_says_what_it_takes_the_groups_to_be(tmp_path):
    (tmp_path / "nccl.log").write_text(LOG)
    job = loaded(tmp_path / "nccl.log", free_ranks=32)
    assert summary(job) == {("allgather", 8, 1600): 2, ("allreduce", 4, 100): 2, ("alltoall", 4, 80): 1}
    assert [each.groups[0].tolist() for each in job.calls[:2]] == [list(range(0, 32, 4)), [0, 1, 2, 3]]
    assert "32 are assumed" in job.assumptions[0] and "4 apart" in job.assumptions[1]
    told = loaded(tmp_path / "nccl.log", tp=8, dp=4)
    assert [(each.axis, each.groups[0, 1]) for each in told.calls] == [("tp", 1), ("dp", 8), ("dp", 8)]


def test_a_record_is_divided_by_its_steps(tmp_path):
    job = loaded(saved(tmp_path / "record.json", RECORD))
    assert (summary(job), job.calls[0].groups.tolist()) == ({("allgather", 2, 1024): 4}, [[0, 2], [1, 3]])


def test_the_stored_record_opens():
    job = loaded(Path(__file__).parents[1] / "stored" / "record-1.json")
    assert (job.ranks, len(job.calls), summary(job)["allgather", 4, 1968128]) == (4, 4, 4)


SAMPLES = {"profile": json.dumps(PROFILE, indent=1), "dump": json.dumps(DUMP, indent=1), "log": LOG}
SAMPLES["record"] = json.dumps(RECORD, indent=1)


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: gzip.compress(text.replace("gemm", "g\xe9mm").encode("latin-1")),
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(tmp_path, name, encode):
    (tmp_path / "clean_0").write_text(SAMPLES[name])
    (tmp_path / "saved_0").write_bytes(encode(SAMPLES[name]))
    assert summary(loaded(tmp_path / "saved_0")) == summary(loaded(tmp_path / "clean_0"))


def test_damaged_traces_are_read_or_refused(tmp_path):
    path, rng, refused = tmp_path / "trace_0", random.Random(0), 0
    for seed in range(100):
        damaged = bytearray(pickle.dumps(DUMP))
        damaged[rng.randrange(len(damaged))] = rng.randrange(256)
        for content in (damaged, *(mutated(text, seed).encode() for text in SAMPLES.values())):
            path.write_bytes(content)
            try:
                job = loaded(path)
                assert all(0 <= each.groups.min() <= each.groups.max() < job.ranks for each in job.calls)
            except synth.InputError as error:
                refused += "trace_0" in str(error)
    assert refused > 100


def test_the_public_trace_of_ddp(corpus):
    job = loaded(corpus / "traces" / "profiler-ddp-2gpu.json.gz")
    sums = sorted(each.size_bytes // 4 for each in job.calls if each.collective == "allreduce")
    assert (job.ranks, len(sums), sums[0], sums[-1]) == (2, 5, 2_049_000, 7_875_584)
    assert [each.count for each in job.calls] == [1] * 7 and job.calls[-1].collective == "broadcast"
    assert all(each.measured_us > 0 for each in job.calls) and not job.assumptions


def test_the_public_trace_in_the_old_form(corpus):
    job = loaded(corpus / "traces" / "profiler-old-128gpu.json.gz")
    assert job.ranks == 128 and "names no groups" in job.assumptions[0]
    assert summary(job)["allreduce", 128, 4 * 19_618_307] == 0.5
    assert summary(job)["allgather", 64, 1 << 30] == 1  # its output is 64 times its input


def test_the_public_trace_of_serving(corpus):
    job = loaded(corpus / "traces" / "profiler-serving-b200.json.gz")
    assert (job.ranks, summary(job)) == (8, {("allgather", 8, 2 * 201_088): 1})
    assert "vllm::all_reduce" in job.assumptions[0] and "Nothing marks the steps" in job.assumptions[1]


def test_the_public_dumps_of_megatron(corpus):
    job = loaded(corpus / "traces" / "flight-recorder")
    groups = {(each.collective, *group) for each in job.calls for group in each.groups.tolist()}
    assert job.ranks == 16 and "Nothing marks the steps" in job.assumptions[0]
    assert {("reducescatter", 0, 1), ("alltoallv", 0, 1, 2, 3), ("sendrecv", 4, 8)} <= groups


@pytest.mark.parametrize("piece", [2000, 3001, 7777])
def test_a_long_profile_reads_the_same_in_pieces(tmp_path, monkeypatch, piece):
    decoys = [event('a "}, {" b', "cpu_op", 1, listed=[{"a": 1}, {"b": "}, {"}])] * 9
    events = [each for own in PROFILE["traceEvents"] for each in (own, *decoys)]
    document = {
        "traceEvents": events,
        "devices": [{"id": 0}] * 500,
        "distributedInfo": PROFILE["distributedInfo"],
    }
    whole = loaded(saved(tmp_path / "t.json", document))
    monkeypatch.setattr(profiler, "_PIECE", piece)
    assert len(list(profiler._pieces(tmp_path / "t.json"))) > 1
    cut = loaded(tmp_path / "t.json")
    assert (cut.ranks, summary(cut), cut.overlap) == (8, {("allgather", 4, 64): 2}, whole.overlap)
