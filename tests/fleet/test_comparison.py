import json

import pytest

from synth.fleet.comparison import parse_mix
from synth.kinds import Kind
from tests.topology.helpers import EXAMPLES

RAILS = "ndv4", "--nodes", 4, "--fabric", "rail-optimized", "--fabric", "rail-only"


def test_rail_only_saves_the_spines_and_loses_little(run):
    result = run("compare", *RAILS, "--mix", "allreduce:1GB,alltoall:1GB:3", "--json")
    joined, apart = json.loads(result.stdout)
    assert [(c["name"], c["switches"], c["ports"]) for c in (joined, apart)] == [
        ("ndv4 rail-optimized", 10, 96),
        ("ndv4 rail-only", 8, 32),
    ]
    assert apart["time_us"] == pytest.approx(joined["time_us"], rel=0.1)
    allreduce, alltoall = apart["collectives"]
    assert apart["time_us"] == pytest.approx(allreduce["time_us"] + 3 * alltoall["time_us"])


def test_the_table_shows_what_oversubscription_costs(run):
    files = [EXAMPLES[0].with_name(f"{name}.toml") for name in ("rail-only", "fat-tree")]
    result = run("compare", *files, "--mix", "alltoall", "--size", "64MB")
    row = next(line for line in result.stdout.splitlines() if line.startswith("alltoall 64 MiB"))
    assert int(row.split("(+")[1].rstrip("%)")) > 100


def test_the_default_mix_is_four_collectives_at_each_size():
    mix = parse_mix((), ("1K", "2K"))
    assert (len(mix), mix[-1]) == (8, (Kind.ALLTOALL, 2048, 1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ndv4"], "Give two clusters"),
        (["ndv4", "ndv5", "--mix", "allreduce:1MB:0"], "COLLECTIVE[:SIZE[:CALLS]]"),
        (["ndv4", "ndv5", "--mix", "allredcue"], "Did you mean 'allreduce'"),
        (["ndv4", "ndv5", "--mix", "allgather:8"], "allgather on ndv4"),
    ],
)
def test_bad_requests_are_refused(arguments, message, run):
    result = run("compare", *arguments)
    assert result.exit_code == 2
    assert message in result.stderr
