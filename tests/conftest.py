import os
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

from synth.cli import cli
from synth.tuning.tables import Supply

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("SYNTH_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def _solved_tables():
    return {}


@pytest.fixture
def solved_once(_solved_tables, monkeypatch):
    """For tests of what is done with tables: the cache starts empty, but no sweep is made a second time."""
    solve = Supply.solve

    def remembering(supply, requests, corrections=None):
        if corrections or supply.time_limit_s:
            return solve(supply, requests, corrections)
        known = _solved_tables.setdefault(supply.cluster.digest(), {})
        known |= {table.request: table for table in solve(supply, [r for r in requests if r not in known])}
        return [known[request] for request in requests]

    monkeypatch.setattr(Supply, "solve", remembering)


@pytest.fixture(scope="session")
def corpus():
    """The folder of public measurements, plans and topologies."""
    if not os.environ.get("SYNTH_CORPUS"):
        pytest.skip("SYNTH_CORPUS is not set")
    return Path(os.environ["SYNTH_CORPUS"])


@pytest.fixture
def run():
    """Runs `synth` with these arguments. The result has `exit_code`, `stdout` and `stderr`."""
    return lambda *arguments: CliRunner().invoke(cli, [str(a) for a in arguments], catch_exceptions=False)
