"""`synth topology`."""

from __future__ import annotations

from typing import Any

import click

from synth.cli import importing, options
from synth.cli.output import print_json, print_table, progress
from synth.units import counted

_SHOWN_ROWS = 24


@click.group("topology")
def command() -> None:
    """List the catalogue, show a cluster as synth understands it, or import or export one.

    \b
    Example:
      synth topology show ndv4 --nodes 4 --fabric rail-only
    """


command.add_command(importing.command, "import")


@command.command("list")
@options.as_json
def list_nodes(as_json: bool) -> None:
    """List the node types in the catalogue.

    \b
    Example:
      synth topology list --json
    """
    from synth.topology import catalogue

    rows = catalogue.listing()
    if as_json:
        print_json(rows)
        return
    cells = ((r["name"], r["gpus"], r["nics"], r["summary"], next(iter(r["aliases"]), "")) for r in rows)
    print_table(cells, ("Name", "GPUs", "NICs", "Machine", "Also known as"))
    click.echo("\nA cluster may also be a graph (ring:8, mesh:4x8, torus:4x4x4), a file, or auto.")


@command.command("show")
@options.cluster
@options.nodes
@options.fabric
@options.ranks
@click.option("--like", metavar="NAME", help="The catalogue node that fills the gaps of another tool's file.")
@options.as_json
def show(
    cluster: str, nodes: int | None, fabric: str | None, ranks: str | None, like: str | None, as_json: bool
) -> None:
    """Show a cluster as synth understands it, at data-sheet rates.

    \b
    Examples:
      synth topology show ndv4 --nodes 4 --fabric rail-only
      synth topology show cluster.toml --json
    """
    from synth.importers import loading
    from synth.topology.summary import summarize

    with progress(f"Reading {cluster}"):
        summary = summarize(loading.cluster(cluster, nodes=nodes, fabric=fabric, ranks=ranks, like=like))
    if as_json:
        print_json(summary)
    else:
        _print_summary(summary)


@command.command("export")
@options.cluster
@options.output("FILE.graphml, or FILE.xml for SimGrid.", required=True)
@options.nodes
@options.fabric
@options.ranks
@options.ideal
@options.as_json
def export(cluster: str, output: str, as_json: bool, **settings: Any) -> None:
    """Write a cluster in another tool's format.

    \b
    Example:
      synth topology export ndv4 --nodes 4 -o platform.xml
    """
    from synth.fleet import exports

    with progress(f"Writing {output}"):
        name = exports.export(cluster, output, **settings)
    if as_json:
        print_json({"path": output, "tool": name})
    else:
        click.echo(f"Wrote {output} ({name}).")


def _fabric(summary: dict[str, Any]) -> str:
    nouns = {"planes": "plane", "switches": "switch", "ports": "port"}
    counts = ", ".join(counted(summary[key], noun) for key, noun in nouns.items())
    return f"{summary['fabric']}, {summary['routing']} routing; {counts}"


def _print_summary(summary: dict[str, Any]) -> None:
    bases = [constant["basis"] for constant in summary["constants"].values()]
    rows = [
        ("Cluster", summary["name"]),
        ("GPUs", "{gpus:,} {gpu}".format(**summary)),
        ("Nodes", f"{summary['nodes']:,}"),
        ("NICs", "{nics:,} {network}".format(**summary) if summary["nics"] else ""),
        ("Fabric", _fabric(summary) if summary["fabric"] else ""),
        ("Symmetry", " x ".join(map(str, summary["symmetry"])) or "none"),
        ("Constants", ", ".join(f"{bases.count(basis)} {basis}" for basis in sorted(set(bases)))),
        *(
            ("Fault", f"{name} has {share:.0%} of its rate" if share else f"{name} is out")
            for name, share in summary["faults"].items()
        ),
        *(("Assumed", assumption) for assumption in summary["assumptions"]),
    ]
    print_table(row for row in rows if row[1])
    click.echo()
    links = summary["links"]
    print_table(
        ((r["kind"], f"{r['count']:,}", f"{r['rate_gbs']:g}", r["example"]) for r in links[:_SHOWN_ROWS]),
        ("Links", "Count", "GB/s each way", "Such as"),
    )
    if len(links) > _SHOWN_ROWS:
        click.echo(f"... and {counted(len(links) - _SHOWN_ROWS, 'more rate')}, which --json lists")
    click.echo()
    levels = ((r["name"], f"{r['groups']:,}", f"{r['least_gbs']:g}") for r in summary["levels"])
    print_table(levels, ("Level", "Count", "GB/s into the narrowest"))
