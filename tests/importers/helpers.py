"""Small samples of every format, written for these tests."""

import random

from synth.importers.topology import import_files


def smi(gpus, between, nics=(), legend=True):
    """`nvidia-smi topo -m`, from the cell of each GPU pair and, for each NIC, its cell with each GPU."""
    labels = [f"GPU{gpu}" for gpu in range(gpus)] + [f"NIC{nic}" for nic in range(len(nics))]

    def cell(a, b):
        a, b = sorted((a, b))
        return " X " if a == b else between(a, b) if b < gpus else nics[b - gpus][a] if a < gpus else "SYS"

    lines = ["\t" + "\t".join([*labels, "CPU Affinity", "NUMA Affinity"])]
    for a, label in enumerate(labels):
        tail = [f"{a * 2 // gpus * 32}-{a * 2 // gpus * 32 + 31}", str(a * 2 // gpus)] if a < gpus else []
        lines.append("\t".join([label, *(cell(a, b) for b in range(len(labels))), *tail]))
    if legend:
        lines += ["", "Legend:", "", "  X    = Self", "  PIX  = One bridge", "  NV#  = Bonded NVLinks", ""]
        lines += [f"  NIC{nic}: mlx5_{nic}" for nic in range(len(nics))]
    return "\n".join(lines) + "\n"


def beside(*gpus, of=4):
    return ["PIX" if gpu in gpus else "SYS" for gpu in range(of)]


def rocm(gpus, **tables):
    titles = {"weight": "Weight between two GPUs", "kind": "Link Type between two GPUs", "rate": "Bandwidth"}
    lines = ["===== ROCm System Management Interface ====="]
    for name, cell in tables.items():
        own = "N/A" if name == "rate" else "0"
        lines += [f"===== {titles[name]} =====", "     " + "  ".join(f"GPU{gpu}" for gpu in range(gpus))]
        for a in range(gpus):
            lines.append(f"GPU{a}  " + "  ".join(own if a == b else cell(a, b) for b in range(gpus)))
        lines.append("")
    return "\n".join(lines)


def ibnetdiscover(cables):
    """From (end, end, speed), where an end is a switch's name or the description `HOST DEVICE`."""
    ends = list(dict.fromkeys(end for cable in cables for end in cable[:2]))
    guid = {end: f"{'H' if ' ' in end else 'S'}-{number:016x}" for number, end in enumerate(ends, 1)}
    lines = ["#", "# Topology file", "#"]
    for end in ends:
        kind, description = ("Ca", end) if " " in end else ("Switch", f"MF0;{end}:MQM9700/U1")
        lines += ["", "vendid=0x2c9", f'{kind}\t65 "{guid[end]}"\t\t# "{description}"']
        peers = [(b if a == end else a, speed) for a, b, speed in cables if end in (a, b)]
        for port, (peer, speed) in enumerate(peers, 1):
            lines.append(f'[{port}]\t"{guid[peer]}"[1]\t\t# "{peer}" lid 7 {speed}')
    return "\n".join(lines) + "\n"


def rail_cables(hosts=4):
    cables = [(f"gpu-{h} mlx5_{r}", f"leaf{h // 2}{r}", "4xNDR") for h in range(hosts) for r in range(4)]
    leaves = dict.fromkeys(cable[1] for cable in cables)
    return cables + [(leaf, f"spine{spine}", "4xNDR") for leaf in leaves for spine in (0, 0, 1)]


SWITCHED = smi(4, lambda a, b: "NV12", [beside(0, 1), beside(0, 1), beside(2, 3), beside(2, 3), beside()])

PCI_TREE = """<!-- made by hand -- for tests -->
<system version="1">
  <cpu numaid="0">
    <pci busid="ffff:ff:01.0" class="0x060400">
      <pci busid="0002:00:00.0" class="0x030200" link_speed="16.0 GT/s PCIe" link_width="16"/>
      <pci busid="0102:00:00.0" class="0x020700"/>
    </pci>
    <pci busid="0000:03:00.0" class="0x030000" vendor="0x1a03"/>
  </cpu>
  <cpu numaid="1">
    <pci busid="ffff:ff:02.0" class="0x060400">
      <pci busid="0001:00:00.0" class="0x030200" link_speed="16 GT/s" link_width="8"/>
      <pci busid="0101:00:00.0" class="0x020700"/>
    </pci>
  </cpu>
</system>
"""

DUMP = """<system version="1">
  <cpu host_hash="0x1" numaid="0">
    <pci busid="0000:0A:00.0" class="0x030200" vendor="0x10de" device="0x20b0">
      <gpu dev="1" sm="80" rank="0"><nvlink target="0000:0b:00.0" count="4" tclass="0x030200"/></gpu>
    </pci>
    <pci busid="0000:0b:00.0" class="0x030200" vendor="0x10de" device="0x20b0">
      <gpu dev="0" sm="80" rank="1"><nvlink target="0000:0a:00.0" count="4" tclass="0x030200"/></gpu>
    </pci>
    <pci busid="0000:0c:00.0" class="0x020000" vendor="0x15b3">
      <nic><net name="mlx5_0+mlx5_1" dev="0" speed="400000" gdr="1"/></nic>
    </pci>
    <nic><net name="eth0" dev="1" speed="10000" gdr="0"/></nic>
  </cpu>
</system>
"""

TREE = """# two leaves
SwitchName=top Switches=leaf.[1-2]
SwitchName=leaf.1 Nodes=n[01,03]
switchname=leaf.2 \\
    nodes=n02,n[04-05] LinkSpeed=100  # three
"""

BLOCKS = "BlockName=a Nodes=n[01,03]\nBlockName=b Nodes=n02,n[04-05]\nBlockSizes=2\n"

YAML = """---
- topology: wide
  cluster_default: true
  tree:
    switches:
      - switch: top
        children: leaf.[1-2]
      - switch: leaf.1
        nodes: n[01,03]
      - switch: leaf.2
        nodes: n02,n[04-05]
- topology: plain
  flat: true
"""

TACCL = """{
  "name": "Triangle_32KB", "gpus_per_node": 3, "nics_per_node": 1, "alpha": 0.3,
  "links": [[0, 1, 1], [1, 0, 1], [1, 1, 0]],
  "betas": [[0, 1, 2], [1, 0, 2], [2, 2, 0]],
  "remote_beta": 4
}
"""

AMD_SMI = """LINK TYPE TABLE:
             0000:0c:00.0 0000:22:00.0
0000:0c:00.0 SELF         XGMI
0000:22:00.0 XGMI         SELF

NUMA BW TABLE:
             0000:0c:00.0 0000:22:00.0
0000:0c:00.0 N/A          64000-128000
0000:22:00.0 64000-128000 N/A
"""

SAMPLES = {
    "nvidia-smi": SWITCHED,
    "rocm-smi": rocm(4, weight=lambda a, b: "15" if (a + b) % 2 else "30", kind=lambda a, b: "XGMI"),
    "amd-smi": AMD_SMI,
    "pci-tree": PCI_TREE,
    "dump": DUMP,
    "tree": TREE,
    "blocks": BLOCKS,
    "yaml": YAML,
    "ibnetdiscover": ibnetdiscover(rail_cables()),
    "taccl": TACCL,
}


def imported(folder, *texts, **options):
    paths = [folder / f"sample{number}.txt" for number in range(len(texts))]
    for path, text in zip(paths, texts, strict=True):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return import_files(paths, **options)


def mutated(text, seed):
    rng = random.Random(seed)
    words = [
        "",
        "0",
        "-1",
        "9" * 30,
        "[",
        "]",
        ",",
        '"',
        "\n",
        "\0",
        "\u0663",
        "NV99",
        "X",
        "1e999",
        "- ",
        ": ",
    ]
    for _ in range(rng.randint(1, 3)):
        at, other = rng.randrange(len(text) + 1), rng.randrange(len(text) + 1)
        lines = text.split("\n")
        line = rng.randrange(len(lines))
        text = rng.choice(
            [
                text[:at],
                text[:at] + rng.choice(words) + text[at + rng.randint(0, 3) :],
                text[:at] + rng.choice(words) + text[at + 1 :],
                text[:at] + text[other : other + 20] + text[at:],
                "\n".join(lines[:line] + lines[line + 1 :]),
                "\n".join(lines[: line + 1] + lines[line:]),
            ]
        )
    return text
