from pathlib import Path

import pytest

import synth
from synth.jobs.layout import Layout
from tests.importers.helpers import mutated
from tests.jobs.helpers import LLAMA_70B, job_file, loaded, saved, summary

STORED = Path(__file__).parents[1] / "stored" / "job-1.toml"


def test_the_stored_job_file_opens():
    job = loaded(STORED)
    assert (job.ranks, job.hosts[::15], str(job.layout)) == (128, ("gpu-01", "gpu-16"), "tp 8, dp 16")
    assert summary(job) == {("allgather", 16, 214 << 20): 160, ("allreduce", 16, 4096): 1}
    assert job.calls[0].groups[:2].tolist() == job.calls[1].groups.tolist()


def test_ranks_count_as_in_megatron():
    layout = Layout.of({"tp": 2, "cp": 2, "ep": 2, "pp": 2}, 32)
    firsts = {
        axis: layout.groups(axis)[0].tolist() for axis in ("tp", "cp", "ep", "edp", "dp", "pp", "cp+dp")
    }
    assert firsts == {
        "tp": [0, 1], "cp": [0, 2], "ep": [0, 4], "edp": [0, 8], "dp": [0, 4, 8, 12], "pp": [0, 16],
        "cp+dp": list(range(0, 16, 2)),
    }  # fmt: skip


def test_dp_may_count_the_expert_groups_or_their_ranks():
    assert Layout.of({"ep": 4, "dp": 8}, 32) == Layout.of({"ep": 4, "dp": 32}, 32) == Layout.of({"ep": 4}, 32)


def test_an_order_names_axes_as_a_device_mesh_does(tmp_path):
    calls = ("allreduce", "replicate", "1MB"), ("sendrecv", "shard", "1MB")
    job = loaded(job_file(tmp_path / "j.toml", *calls, shard=3, replicate=2, order=["shard", "replicate"]))
    assert job.calls[0].groups.tolist() == [[0, 1], [2, 3], [4, 5]]
    assert job.calls[1].groups.tolist() == [[0, 2], [2, 4], [1, 3], [3, 5]]


def test_options_override_the_file_and_dp_is_what_is_left(tmp_path):
    path = job_file(tmp_path / "j.toml", ("allreduce", "dp", "1MB"), tp=8)
    assert [loaded(path, 32, tp=tp).calls[0].group_size for tp in (None, 2)] == [4, 16]


def test_a_job_file_may_name_a_model(tmp_path):
    config = saved(tmp_path / "llama.json", LLAMA_70B)
    (tmp_path / "j.toml").write_text('[layout]\ntp = 8\ndp = 2\n[model]\nconfig = "llama.json"\nseq = 512\n')
    assert summary(loaded(tmp_path / "j.toml")) == summary(loaded(config, tp=8, dp=2, seq=512))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"allgather"', '"algather"', "line 9: Unknown collective 'algather'. Did you mean 'allgather'"),
        ('groups = "dp"', 'groups = "data"', "line 10: Unknown axis 'data'"),
        ('"214MB"', '"big"', "line 11: Cannot read the size"),
        ("count", "cuont", "line 12: Unknown key in calls 'cuont'. Did you mean 'count'"),
        ("tp = 8", "tq = 8", "Unknown axis 'tq'"),
        ("tp = 8", 'tp = 8\norder = ["dp"]', "lacks the axis 'tp'"),
        ('"1-127:8"', '"1-63:8"', "equal size"),
        ('"1-127:8"', '"1-255:16"', "has rank 241"),
        ("format = 1", "format = 2", "format 2"),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause(tmp_path, old, new, cause):
    (tmp_path / "j.toml").write_text(STORED.read_text().replace(old, new))
    with pytest.raises(synth.InputError, match=cause):
        loaded(tmp_path / "j.toml")


def test_damaged_job_files_are_read_or_refused(tmp_path):
    for seed in range(200):
        (tmp_path / "j.toml").write_text(mutated(STORED.read_text(), seed))
        try:
            job = loaded(tmp_path / "j.toml")
            assert all(call.groups.max() < job.ranks for call in job.calls)
        except synth.InputError as error:
            assert "j.toml" in str(error)


def test_a_models_options_are_refused_where_they_would_change_nothing():
    with pytest.raises(synth.InputError, match="--grad-dtype describes a model"):
        loaded(STORED, grad_dtype="float32")
