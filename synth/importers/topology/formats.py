"""Recognizing which tool wrote a text."""

from __future__ import annotations

import re

from synth.importers.topology import amd_smi, iblinks, ibnetdiscover, nccl_xml, nvidia_smi, slurm, taccl
from synth.importers.topology.facts import Facts
from synth.importers.topology.text import Text, cleaned

_FORMATS = (
    (nccl_xml.recognizes, nccl_xml.read),
    (ibnetdiscover.recognizes, ibnetdiscover.read),
    (iblinks.recognizes, iblinks.read),
    (amd_smi.is_json, amd_smi.read_json),
    (slurm.recognizes, slurm.read),
    (taccl.recognizes, taccl.read),
    (nvidia_smi.recognizes, nvidia_smi.read),
    (amd_smi.recognizes, amd_smi.read),
)


def read_facts(name: str, content: str) -> Facts:
    text = cleaned(name, content)
    for recognizes, read in _FORMATS:
        if recognizes(text):
            return read(text)
    raise text.error(text.line_at(len(text.content) - len(text.content.lstrip(" \t\n"))), _refusal(text))


def _refusal(text: Text) -> str:
    if not text.content.strip():
        return "the file is empty. Save the tool's output again."
    if "<graphml" in text.content or re.search(r"(?m)^\s*(format|node|gpus) *= ", text.content[:4096]):
        return "this is a cluster file already. Give it as CLUSTER."
    if re.search(r"(?m)^[0-9]+([,;\t][0-9]+){3}", text.content[:4096]):
        return "this is a table of counts, not a topology. Give it to `synth plan` as --matrix."
    return (
        "unknown format, or cut off near its start. Give the output of `nvidia-smi topo -m`, "
        "`rocm-smi --showtopo`, `amd-smi topology`, ibnetdiscover or iblinkinfo, NCCL's or RCCL's topology "
        "XML, Slurm's topology.conf or topology.yaml, or TACCL's topology JSON."
    )
