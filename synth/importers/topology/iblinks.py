"""An InfiniBand fabric with a line for each port, as `iblinkinfo` and `ibnetdiscover -p` list it."""

from __future__ import annotations

import re

from synth.importers.topology.facts import NetworkFacts
from synth.importers.topology.ibnetdiscover import IN_A_SWITCH, Record, facts_of, rate_in
from synth.importers.topology.text import Text

_END = r"(SW|CA|RT) +[0-9]+ +[0-9]+ (0x[0-9a-f]+)"
_PORT = re.compile(rf"\s*{_END} +([0-9]+)x +(\S+) +(?:- +{_END} +\( *'(.*)' +- +'(.*)' *\)|'(.*)')")
_HEAD = re.compile(r"\s*(?:CA: (.*)|Switch: (0x[0-9a-f]+) (.*)):\s*$")
_LINK = re.compile(
    r"\s*(?:0x[0-9a-f]+ +)?([0-9]+) +[0-9]+\[[ 0-9]*\] ==\( *([0-9]{1,2})X +([0-9]{1,3}(?:\.[0-9]+)?) Gbps"
    r'([^=]*)==> +([0-9]+) +[0-9]+\[[ 0-9]*\] +"(.*)"'
)
_DATA_GBPS = {2: 2, 5: 4, 10: 8, 14: 14, 25: 25, 53: 50, 106: 100, 212: 200}  # by a lane's signalling rate


def recognizes(text: Text) -> bool:
    return bool(re.search(rf"\] ==\(.*\)==>|(?m:^[ \t]*{_END} +[0-9]+x )", text.content))


def read(text: Text) -> NetworkFacts:
    return facts_of(text, _by_lid(text) if ")==>" in text.content else _by_guid(text))


def _by_guid(text: Text) -> dict[str, Record]:
    records: dict[str, Record] = {}
    for number, line in enumerate(text.lines, 1):
        if port := _PORT.match(line):
            kind, guid, lanes, speed, _, peer, name, peer_name, unplugged = port.groups()
            own = Record({"SW": "Switch", "CA": "Ca", "RT": "Rt"}[kind], name or unplugged or "", number)
            ports = records.setdefault(guid, own).ports
            if peer and not IN_A_SWITCH.search(name + peer_name):
                ports.append((peer, rate_in(f"{lanes}x{speed}"), number))
        elif re.match(r"\s*(SW|CA) +[0-9]", line):
            raise text.error(number, "cannot read this port. Save the whole output of ibnetdiscover -p.")
    return records


def _by_lid(text: Text) -> dict[str, Record]:
    """A port's line names its peer by LID alone."""
    records: dict[str, Record] = {}
    record = None
    for number, line in enumerate(text.lines, 1):
        if head := _HEAD.match(line):
            record = Record("Switch" if head[2] else "Ca", head[1] or head[3] or "", number)
        elif (link := _LINK.match(line)) and record:
            lid, lanes, signalling, state, peer, peer_name = link.groups()
            own = Record(record.kind, record.description, record.line)
            lane_gbps = 10 if "FDR10" in state else _DATA_GBPS.get(int(float(signalling)), 0)
            if not IN_A_SWITCH.search(record.description + peer_name):
                ports = records.setdefault(f"lid{lid}", own).ports
                ports.append((f"lid{peer}", int(lanes) * lane_gbps / 8, number))
        elif "==(" in line and not re.search(r"Down|Polling|Disabled", line):
            raise text.error(
                number, "cannot read this port. Save the whole output of iblinkinfo, without options."
            )
    return records
