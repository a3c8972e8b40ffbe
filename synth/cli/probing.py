"""`synth probe plan` and `synth probe judge`."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from synth.cli import options
from synth.cli.output import print_json, print_table, progress, warn
from synth.units import counted

if TYPE_CHECKING:
    from synth.fleet.diagnosis import Diagnosis


@click.group("probe")
def command() -> None:
    """Plan link tests, and find faults from their results.

    \b
    Example:
      synth probe plan cluster.toml -o probe.sh
      sh probe.sh > results.csv
      synth probe judge cluster.toml results.csv -o today.toml
    """


@command.command("plan")
@options.cluster
@options.nodes
@options.fabric
@options.ranks
@options.output("Write the tests here: a script if the name ends in .sh, or else CSV to fill in.")
@options.as_json
def plan(
    cluster: str, nodes: int | None, fabric: str | None, ranks: str | None, output: str | None, as_json: bool
) -> None:
    """Plan rounds of pair tests that share no link and cover every NIC.

    Under pinned routing they cover every uplink too. Otherwise a test can only name the leaf.

    A test runs ib_write_bw (ib_send_bw on EFA, iperf3 on Ethernet and Slingshot) over ssh for five seconds.
    Under pinned routing it runs as `$PIN_ROUTE leaf0,spine1@2,leaf3@2 COMMAND...`, where PIN_ROUTE is your
    site's way to pin a route, and @2 is the cable that leads to that switch.

    \b
    Example:
      synth probe plan ndv5 --nodes 64 -o probe.sh
    """
    from synth import files
    from synth.fleet import probe_files, probe_rounds
    from synth.importers import loading

    with progress("Choosing tests"):
        built = loading.cluster(cluster, nodes=nodes, fabric=fabric, ranks=ranks)
        rounds = probe_rounds.plan_probes(built)
        tests = probe_files.rows(built, rounds)
    for assumption in built.assumptions:
        warn(f"Assumed: {assumption}")
    if not built.node.nic_names and any(" -d mlx5_" in row.command for row in tests[:1]):
        warn("The commands take nic0 to be mlx5_0, and so on. Give the node its `nic_names` if they differ.")
    if output:
        files.write_text(
            output, (probe_files.as_script if output.endswith(".sh") else probe_files.as_csv)(tests)
        )
    if as_json:
        print_json({"rounds": len(rounds), "tests": [asdict(row) for row in tests], "path": output})
    elif output:
        click.echo(f"Wrote {counted(len(tests), 'test')} in {counted(len(rounds), 'round')} to {output}.")
    else:
        print_table(
            [
                (r.round, r.test, r.src, r.dst, r.via or "-", f"{r.expected_gbs:.1f}", r.command)
                for r in tests
            ],
            ("round", "test", "from", "to", "via", "expected GB/s", "command"),
        )


@command.command("judge")
@options.cluster
@click.argument("results")
@options.nodes
@options.fabric
@options.ranks
@options.output("Write the cluster file, with the faults that were found, here.")
@options.as_json
def judge(
    cluster: str,
    results: str,
    nodes: int | None,
    fabric: str | None,
    ranks: str | None,
    output: str | None,
    as_json: bool,
) -> None:
    """Name good and bad nodes, NICs and links from the tests' results.

    RESULTS is CSV with the columns `test` and `measured_gbs`. Give the cluster that the tests were made for.

    The columns `src`, `dst` and `via` may stand for `test`, and `measured_gbps` gives Gb/s. A rate may have
    its own unit. 0, failed, error and timeout are failures, and a blank was not run. Tests may be missing or
    repeated.

    Rates are compared with those of the tests that went well, and a part with more than 83% left passes. A
    node whose tests all failed is drained.

    \b
    Example:
      synth probe judge ndv5 results.csv --nodes 64 -o today.toml
    """
    from synth.fleet import diagnosis, probe_files, probe_rounds
    from synth.importers import loading

    with progress("Judging"):
        built = loading.cluster(cluster, nodes=nodes, fabric=fabric, ranks=ranks)
        rounds = probe_rounds.plan_probes(built)
        measured = probe_files.read_results(results, probe_files.rows(built, rounds))
        found = diagnosis.diagnose(built, [probe for probes in rounds for probe in probes], measured)
    for message in found.warnings:
        warn(message)
    if output:
        loading.write_cluster_file(found.description, output)
    if as_json:
        print_json(_document(found) | {"path": output})
    else:
        _print(found, output)


def _document(found: Diagnosis) -> dict[str, object]:
    bad = [
        {"part": f.label, "kind": f.part.kind, "share": f.share, "tests": f.tests, "or": f.alternatives}
        for f in found.faults
    ]
    rest = {"good": found.good, "untested": found.untested, "unexplained": found.unexplained}
    return {"bad": bad, **rest, "faults": found.description.faults}


def _print(found: Diagnosis, output: str | None) -> None:
    rows = [
        (" or ".join((f.label, *f.alternatives)), f.part.kind, f"{f.share:.0%}", f.tests)
        for f in found.faults
    ]
    print_table(rows, ("bad part", "kind", "rate left", "tests") if rows else ())
    counts = [
        counted(len(names), kind.replace("nics", "NICs")[:-1]) for kind, names in found.good.items() if names
    ]
    click.echo(f"{'' if rows else 'No fault found. '}Good: {', '.join(counts) or 'nothing'}.")
    if output:
        click.echo(f"Wrote {output}.")
