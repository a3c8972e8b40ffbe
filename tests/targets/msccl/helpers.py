"""Small plans written by hand, and ways to damage them."""

import re

from synth.targets.msccl.reader import parse_program
from synth.targets.msccl.verifier import verify_program

_STEP = re.compile(r"(\w+)(?: ([ios])(-?\d+))?(?: >([ios])(-?\d+))?(?: x(\d+))?(?: @(\d+)\.(\d+))?( !)?")


def xml(coll, chunks, gpus, **header):
    """`gpus[rank]` lists blocks as (send, recv, channel, "step; step").

    A step such as `rrc i0 >o2 x3 @1.4 !` has a source, a destination, a count, a wait and a signal.
    """
    header = {
        "name": "test", "proto": "Simple", "nchannels": 4, "nchunksperloop": chunks, "ngpus": len(gpus),
        "coll": coll, "inplace": 1, "outofplace": 0, "minBytes": 0, "maxBytes": 1 << 30, **header,
    }  # fmt: skip
    size = 0 if header.pop("undeclared", False) else chunks * len(gpus)
    lines = ["<algo " + " ".join(f'{k}="{v}"' for k, v in header.items() if v is not None) + ">"]
    for rank, blocks in enumerate(gpus):
        lines.append(f'  <gpu id="{rank}" i_chunks="{size}" o_chunks="{size}" s_chunks="64">')
        for number, (send, recv, channel, steps) in enumerate(blocks):
            lines.append(f'    <tb id="{number}" send="{send}" recv="{recv}" chan="{channel}">')
            lines += [_step(i, text.strip()) for i, text in enumerate(steps.split(";")) if text.strip()]
            lines.append("    </tb>")
        lines.append("  </gpu>")
    return "\n".join([*lines, "</algo>\n"])


def _step(number, text):
    op, src, srcoff, dst, dstoff, count, block, step, signals = _STEP.fullmatch(text).groups()
    return (
        f'      <step s="{number}" type="{op}" srcbuf="{src or "i"}" srcoff="{srcoff or -1}" '
        f'dstbuf="{dst or "o"}" dstoff="{dstoff or -1}" cnt="{count or 1}" depid="{block or -1}" '
        f'deps="{step or -1}" hasdep="{int(bool(signals))}"/>'
    )


def findings(text, target=None, **options):
    return verify_program(parse_program(text.encode(), "plan.xml", target), **options)


def faults(text, target=None, **options):
    return "\n".join(str(f) for f in findings(text, target, **options) if not f.warning)


def pair(coll, chunks, blocks, **header):
    """Two ranks that mirror each other. `send` and `recv` are flags, and `{me}` and `{peer}` are ranks."""
    gpus = [
        [
            (1 - me if send else -1, 1 - me if recv else -1, channel, steps.format(me=me, peer=1 - me))
            for send, recv, channel, steps in blocks
        ]
        for me in (0, 1)
    ]
    return xml(coll, chunks, gpus, **header)


def ring_allreduce(ranks, count=1, **header):
    """In place, with fused steps. One block sums and another gathers."""
    gpus = []
    for rank in range(ranks):
        at = [f"i{(rank - hop) % ranks * count}" for hop in range(2 * ranks)]
        sums = [f"s {at[0]} x{count}", *(f"rrs {a} x{count}" for a in at[1 : ranks - 1])]
        sums.append(f"rrc {at[ranks - 1]} >{at[ranks - 1]} x{count} !")
        gathers = [f"s {at[ranks - 1]} x{count} @0.{ranks - 1}"]
        gathers += [f"{'r' if hop == ranks - 2 else 'rcs'} >{at[hop]} x{count}" for hop in range(ranks - 1)]
        peers = (rank + 1) % ranks, (rank - 1) % ranks
        gpus.append([(*peers, 0, ";".join(sums)), (*peers, 1, ";".join(gathers))])
    return xml("allreduce", ranks * count, gpus, **header)


def allpairs_allreduce(ranks, **header):
    """Out of place, with fused sums and a chain of nops, from the steps that every runtime has."""
    gpus = []
    for rank in range(ranks):
        peers = [peer for peer in range(ranks) if peer != rank]
        sums = [f"cpy i{rank} >o{rank}", *(f"nop @{block}.1" for block in range(2, ranks))]
        sums += [f"re s{peer} >o{rank}" + " @1.1" * (peer == peers[0]) for peer in peers]
        talks = [(p, p, 0, f"s i{p}; r >s{p} !; s o{rank} @0.{len(sums) - 1}; r >o{p}") for p in peers]
        gpus.append([(-1, -1, 0, ";".join(sums) + " !"), *talks])
    return xml("allreduce", ranks, gpus, **{"inplace": 0, "outofplace": 1, **header})


def round_trip_allreduce(ranks, **header):
    """In place. Only the way of a chunk to its owner and back orders its first read and its last write."""
    gpus = []
    for rank in range(ranks):
        peers = [peer for peer in range(ranks) if peer != rank]
        waits = ["", *(f" @{block}.0" for block in range(ranks))]
        blocks = [(-1, p, 0, f"rrc i{rank} >i{rank}{wait} !") for p, wait in zip(peers, waits, strict=False)]
        blocks += [(p, -1, 0, f"s i{p}") for p in peers] + [(-1, p, 1, f"r >i{p}") for p in peers]
        gpus.append(blocks + [(p, -1, 1, f"s i{rank} @{ranks - 2}.0") for p in peers])
    return xml("allreduce", ranks, gpus, **header)


def damage(text, draw):
    """One random edit, which keeps the file well formed and its steps numbered."""
    lines = text.split("\n")
    row = draw.choice([i for i, line in enumerate(lines) if "<step" in line])
    choice = draw.random()
    if choice < 0.08:
        del lines[row]
    elif choice < 0.16:
        lines.insert(row, lines[row])
    elif choice < 0.28 and "<step" in lines[row + 1]:
        lines[row], lines[row + 1] = lines[row + 1], lines[row]
    elif choice < 0.45:
        row = draw.choice([i for i, line in enumerate(lines) if re.search(r'depid="\d', line)] or [row])
        lines[row] = re.sub(r'depid="\d+" deps="\d+"', 'depid="-1" deps="-1"', lines[row])
    else:
        if choice < 0.55:
            row = draw.choice([i for i, line in enumerate(lines) if re.search("<(algo|gpu|tb) ", line)])
        name, value = draw.choice(re.findall(r' (\w\w+)="([^"]*)"', lines[row]))
        lines[row] = lines[row].replace(f' {name}="{value}"', f' {name}="{_other(name, value, draw)}"')
    number = 0
    for row, line in enumerate(lines):
        lines[row] = re.sub(r'<step s="\d+"', f'<step s="{number}"', line)
        number = 0 if "<tb " in line else number + ("<step " in line)
    return "\n".join(lines)


def _other(name, value, draw):
    if name == "type":
        return draw.choice(["s", "r", "rcs", "rrc", "rrs", "rrcs", "cpy", "re", "nop"])
    if name == "proto":
        return draw.choice(["Simple", "LL", "LL128"])
    if name.endswith("buf"):
        return draw.choice("ios")
    return int(value) + draw.choice([-2, -1, -1, 1, 1, 2]) if re.fullmatch(r"-?\d+", value) else value
