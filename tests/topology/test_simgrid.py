import itertools
import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from lxml import etree

import synth
from tests.topology.helpers import EXAMPLES

REPLAY = "/usr/bin/python3", Path(__file__).parents[2] / "benchmarks" / "_replay.py"


@pytest.mark.parametrize("spec", [*EXAMPLES, "ndv2", "torus:3x3"], ids=lambda spec: Path(spec).stem)
def test_each_route_is_one_unbroken_way_of_the_clusters_path(tmp_path, spec):
    cluster = synth.cluster(spec)
    cluster = synth.cluster(cluster, ranks=cluster.gpu_of_rank[:: 1 + cluster.ranks // 128 * 8].tolist())
    synth.export(cluster, tmp_path / "p.xml")
    zone = etree.parse(tmp_path / "p.xml").find("zone")
    rank_of = {host.get("id"): int(host[0].get("value")) for host in zone.iter("host")}
    src, dst = np.triu_indices(cluster.ranks, 1)
    paths = cluster.paths(src, dst)
    routes = list(zone.iter("route"))
    for route, row in zip(routes, np.flatnonzero(paths.reachable), strict=True):
        assert (rank_of[route.get("src")], rank_of[route.get("dst")]) == (src[row], dst[row])
        links = [2 * int(use.get("id").partition(":")[0]) + (use.get("direction") == "DOWN") for use in route]
        own = slice(*paths.shares.indptr[row : row + 2])
        shares = dict(zip(paths.shares.indices[own], paths.shares.data[own], strict=True))
        assert {link for link in shares if shares[link] > 0.999} <= set(links) <= set(shares)
        assert all(cluster.links.head[a] == cluster.links.tail[b] for a, b in itertools.pairwise(links))


def test_simgrid_shares_a_nic_as_we_do(tmp_path, run):
    if not Path(REPLAY[0]).exists() or subprocess.run([REPLAY[0], "-c", "import simgrid"]).returncode:
        pytest.skip("SimGrid is not installed")
    (tmp_path / "c.toml").write_text("node = 'p4d'\nhosts = ['a&<\"', 'b']\n")
    assert run("topology", "export", tmp_path / "c.toml", "--ideal", "-o", tmp_path / "p.xml").exit_code == 0
    ends = [(f'a&<"/gpu{gpu}', f"b/gpu{gpu}") for gpu in (0, 1)] + [("b/gpu0", 'a&<"/gpu0')]
    job = json.dumps([{"slices": 1, "transfers": [[*pair, 1.25e9, []] for pair in ends]}])
    result = subprocess.run([*REPLAY, tmp_path / "p.xml"], input=job, capture_output=True, text=True)
    assert json.loads(result.stdout) == pytest.approx([200_000], rel=1e-3)


@pytest.mark.parametrize(
    ("nodes", "name", "cause"), [(2, "p.txt", ".xml for SimGrid"), (129, "p.xml", "limit")]
)
def test_what_cannot_be_exported_leaves_no_file(tmp_path, run, nodes, name, cause):
    result = run("topology", "export", "ndv4", "--nodes", nodes, "-o", tmp_path / name)
    assert result.exit_code == 2 and cause in result.stderr and not list(tmp_path.iterdir())
