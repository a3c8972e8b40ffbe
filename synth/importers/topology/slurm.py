"""Slurm's `topology.conf` and `topology.yaml`, and the output of `scontrol show topology`."""

from __future__ import annotations

import graphlib
import re
from collections.abc import Iterator
from dataclasses import dataclass

import yaml

from synth.importers.topology.facts import NetworkFacts, Plug, Trunk
from synth.importers.topology.text import Text, some
from synth.topology.hostlists import MAX_HOSTS, expand_hosts, natural_order

_KEYWORDS = ("switchname=", "blockname=", "blocksizes=", "aggregatedblock=")
_KEYS = {"switchname", "blockname", "nodes", "switches", "linkspeed", "level", "blockindex", "blocksize"}
_CONF = re.compile(r"(?im)^[ \t]*(switchname|blockname)[ \t]*=")
_YAML = re.compile(r"(?m)^[ \t]*(?:- +)?topology *:")
_YAML_LISTS = (("switch", "tree", "switches"), ("block", "block", "blocks"), ("ring", "ring", "rings"))
_UNLISTED = "unlisted"
_MAX_NAMES = 8 * MAX_HOSTS  # a host may be listed at each level, and in several topologies


@dataclass(frozen=True)
class _Entry:
    """A switch or a block."""

    kind: str  # "switch", "block" or "ring"
    name: str
    nodes: list[str]
    children: list[str]
    line: int


def recognizes(text: Text) -> bool:
    return bool(_CONF.search(text.content) or _YAML.search(text.content))


def read(text: Text) -> NetworkFacts:
    topologies: dict[str, list[_Entry]] = {}
    names = 0
    for topology, entry in _conf_entries(text) if _CONF.search(text.content) else _yaml_entries(text):
        topologies.setdefault(topology, []).append(entry)
        names += len(entry.nodes) + len(entry.children)
        if names > _MAX_NAMES:
            raise text.error(entry.line, f"the file lists more than {_MAX_NAMES:,} names. Narrow its ranges.")
    entries = [entry for listed in topologies.values() for entry in listed]
    hosts = sorted({host for entry in entries for host in entry.nodes}, key=lambda h: (natural_order(h), h))
    if not hosts:
        raise text.error(entries[-1].line if entries else 1, "no node is listed. Is the file cut off?")
    if len(hosts) > MAX_HOSTS:
        raise text.error(entries[-1].line, f"past the limit of {MAX_HOSTS:,} hosts. Narrow the ranges.")
    assumptions: list[str] = []
    tree, blocks = (_widest(topologies, kind, assumptions) for kind in ("switch", "block"))
    leaves = _members(tree, hosts, "leaf", assumptions)
    block_members = _members(blocks, hosts, "block", assumptions)
    alone = [(host,) for host in block_members.pop(_UNLISTED, [])]
    return NetworkFacts(
        hosts=tuple(hosts),
        plugs=tuple(Plug(host, leaf) for leaf, members in leaves.items() for host in members),
        trunks=_trunks(text, tree),
        blocks=(*map(tuple, block_members.values()), *alone),
        assumptions=tuple(assumptions),
    )


def _conf_entries(text: Text) -> Iterator[tuple[str, _Entry]]:
    """Lines that start with no keyword are prompts or fences, unless they look like a damaged entry."""
    pending, last = "", text.line_at(len(text.content.rstrip()))
    for number, raw in enumerate([*text.lines, ""], 1):
        line = pending + raw.split("#")[0].strip()
        pending = line[:-1] if line.endswith("\\") else ""
        if pending or not line:
            continue
        if not _CONF.match(line):
            is_cut = any(keyword.startswith(line.lower()) for keyword in _KEYWORDS)
            is_other = line.lower().startswith(_KEYWORDS[2:])
            if is_cut or (re.search(r"(?i)\b(nodes|switches)=|^include\s", line) and not is_other):
                raise text.error(number, "expected SwitchName= or BlockName=. Give the whole, joined file.")
            continue
        fields = {}
        for word in re.sub(r" ?([=,]) ?", r"\1", " ".join(line.split())).split():
            key, equals, value = word.partition("=")
            is_empty = equals and key.lower() == "nodes" and number < last  # as a leaf with no node up is
            if key.lower() not in _KEYS or not (value or is_empty) or value.endswith(","):
                raise text.error(number, f"cannot read {word[-60:]!r}. Is it misspelt, or the file cut off?")
            fields[key.lower()] = value.strip('"').replace("(null)", "")
        kind = "switch" if "switchname" in fields else "block"
        if kind == "switch" and not fields.keys() & {"nodes", "switches"}:
            raise text.error(number, "a switch needs Nodes= or Switches=. Is the file cut off?")
        nodes, children = (expand_hosts(fields.get(k, ""), text.where(number)) for k in ("nodes", "switches"))
        yield "", _Entry(kind, fields[f"{kind}name"], nodes, children, number)


def _yaml_entries(text: Text) -> Iterator[tuple[str, _Entry]]:
    """Those of the cluster's default topology come first, so that it wins a tie."""
    root = _yaml_document(text)
    topologies = [_mapping(text, item) for item in _items(root)]
    topologies.sort(key=lambda topology: _scalar(text, topology.get("cluster_default")).lower() != "true")
    for topology in topologies:
        title = _scalar(text, topology.get("topology"))
        for kind, outer, inner in _YAML_LISTS:
            for item in _items(_mapping(text, topology[outer]).get(inner)) if outer in topology else []:
                fields, line = _mapping(text, item), item.start_mark.line + 1
                lists = (_scalar(text, fields.get(key)) for key in ("nodes", "children"))
                nodes, children = (expand_hosts(names, text.where(line)) for names in lists)
                if kind not in fields or (kind == "switch" and not nodes and not children):
                    raise text.error(line, f"a {kind} needs its name and its members. Is the file cut off?")
                yield title, _Entry(kind, _scalar(text, fields[kind]), nodes, children, line)


def _yaml_document(text: Text) -> yaml.Node | None:
    """The list of topologies, with the lines around it blanked. Nodes keep their line numbers."""
    lines = [line.expandtabs(4) for line in text.lines]
    first = next(i for i, line in enumerate(lines) if _YAML.match(line))
    dash = " " * (lines[first].index("topology") - 2) + "- "  # its item may start with another key
    if not lines[first].lstrip().startswith("-"):
        first = next((i for i in range(first, -1, -1) if lines[i].startswith(dash)), first)
    margin = len(lines[first]) - len(lines[first].lstrip())
    kept = [""] * first
    for line in lines[first:]:
        if line[: margin + 1].strip() and not re.match(r"\s*(-( |$)|#|\w+:( |$))", line):
            break
        kept.append(line)
    try:
        for event in yaml.parse("\n".join(kept), yaml.SafeLoader):
            if isinstance(event, yaml.AliasEvent):
                line_number = event.start_mark.line + 1 if event.start_mark else 1
                raise text.error(line_number, "YAML aliases are not read. Write the list out.")
        root: yaml.Node | None = yaml.compose("\n".join(kept), yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or "unreadable text"
        raise text.error(mark.line + 1 if mark else 1, f"broken YAML ({cause}). Copy it again.") from error
    return root


def _items(node: yaml.Node | None) -> list[yaml.Node]:
    return list(node.value) if isinstance(node, yaml.SequenceNode) else [node] if node else []


def _mapping(text: Text, node: yaml.Node) -> dict[str, yaml.Node]:
    if not isinstance(node, yaml.MappingNode):
        raise text.error(node.start_mark.line + 1, "expected `key: value` lines. Is the file cut off?")
    return {_scalar(text, key): value for key, value in node.value}


def _scalar(text: Text, node: yaml.Node | None) -> str:
    """The text as written, so that `010` stays a name. A list of names becomes a host list."""
    for item in _items(node):
        if not isinstance(item, yaml.ScalarNode):
            raise text.error(item.start_mark.line + 1, "expected a name or a host list.")
    return ",".join(item.value for item in _items(node))


def _widest(topologies: dict[str, list[_Entry]], kind: str, assumptions: list[str]) -> list[_Entry]:
    """The topology of this kind that covers the most nodes."""
    options = {
        title: own for title, entries in topologies.items() if (own := [e for e in entries if e.kind == kind])
    }
    if not options:
        return []
    title = max(options, key=lambda title: len({host for entry in options[title] for host in entry.nodes}))
    if len(options) > 1:
        assumptions.append(f"Of the {kind} topologies {some(list(options))}, the widest is used: {title}.")
    return options[title]


def _members(
    entries: list[_Entry], hosts: list[str], what: str, assumptions: list[str]
) -> dict[str, list[str]]:
    """The hosts of each leaf or block. scontrol repeats them on upper switches, so leaves go first."""
    if not entries:
        return {}
    group_of: dict[str, str] = {}
    twice = []
    for entry in sorted(entries, key=lambda entry: bool(entry.children)):
        for host in entry.nodes:
            if group_of.setdefault(host, entry.name) != entry.name and not entry.children:
                twice.append(host)
    if twice:
        assumptions.append(f"Listed on more than one {what}, and kept on the first: {some(twice)}.")
    if rest := [host for host in hosts if host not in group_of]:
        assumptions.append(f"On no {what} of the topology that is used, so kept apart: {some(rest)}.")
    members: dict[str, list[str]] = {}
    for host in hosts:
        members.setdefault(group_of.get(host, _UNLISTED), []).append(host)
    return members


def _trunks(text: Text, tree: list[_Entry]) -> tuple[Trunk, ...]:
    """From the leaves upwards."""
    children: dict[str, list[str]] = {entry.name: [] for entry in tree}
    for entry in tree:
        if unknown := [child for child in entry.children if child not in children]:
            raise text.error(entry.line, f"the switch {unknown[0]!r} is never defined. Is the file cut off?")
        children[entry.name] += entry.children
    try:
        upwards = list(graphlib.TopologicalSorter(children).static_order())
    except graphlib.CycleError as error:
        line = next(entry.line for entry in tree if entry.name == error.args[1][0])
        raise text.error(line, f"the switches {some(error.args[1][1:])} form a loop. Break it.") from error
    return tuple(Trunk(lower, upper) for upper in upwards for lower in dict.fromkeys(children[upper]))
