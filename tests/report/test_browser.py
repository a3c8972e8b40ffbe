"""The page as headless Chromium lays it out."""

import json
import os
import shutil
import subprocess

import pytest

import synth
from tests.report.helpers import Page, allreduce_log, report

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --allow-file-access-from-files --window-size=1300,900"
)

# The page may run no script, so a second one looks at it through a frame.
INSPECTOR = """
<iframe src="report.html" width="WIDTH" height="800" onload="inspect(this.contentDocument)"></iframe>
<script>
function inspect(page) {
  const all = selector => [...page.querySelectorAll(selector)];
  const box = element => element.getBoundingClientRect();
  const sticksOut = (a, b) =>
    a.left < b.left - 2 || a.right > b.right + 2 || a.top < b.top - 2 || a.bottom > b.bottom + 2;
  document.body.textContent = JSON.stringify({
    heading: page.querySelector("h1").textContent,
    pictures: all("svg").map(svg => [box(svg).width, box(svg).height]),
    cut: all("text").filter(text => sticksOut(box(text), box(text.closest("svg")))).map(t => t.textContent),
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    fetched: page.defaultView.performance.getEntriesByType("resource").length,
    foreign: all("script, img, b").length,
    broken: all("nav a").filter(link => !page.querySelector(link.hash)).length,
  });
}
</script>"""


@pytest.mark.skipif(BROWSER is None, reason="no Chromium on PATH")
def test_the_page_lays_out_in_chromium(run, tmp_path):
    name = "<b>$site$<img src=x>"
    cluster, plan, log = (tmp_path / f"{name}{end}" for end in (".toml", "-" * 90, ".log"))
    cluster.write_text('format = 1\nnode = "ndv4"\nnodes = 2\n[faults]\n"node1/nic3" = 0.5\n')
    synth.plan(cluster, "allreduce", "64K", effort="low").write(plan)
    log.write_text(allreduce_log({1024: 30, 1 << 20: 90}))
    report(run, tmp_path, cluster, plan, log)
    for width, least_width in ((1100, 900), (360, 600)):  # on a phone, each picture scrolls by itself
        seen = inspected(tmp_path, width)
        pictures = seen.pop("pictures")
        assert len(pictures) == 6
        assert all(width > least_width and 120 < height < 1200 for width, height in pictures)
        assert seen == {"heading": name, "cut": [], "overflow": 0, "fetched": 0, "foreign": 0, "broken": 0}


def inspected(tmp_path, width):
    (tmp_path / "inspector.html").write_text(INSPECTOR.replace("WIDTH", str(width)))
    as_root = ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [BROWSER, *FLAGS.split(), *as_root, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    command.append((tmp_path / "inspector.html").as_uri())
    return json.loads(
        Page(subprocess.run(command, capture_output=True, text=True, timeout=180).stdout).texts[-1]
    )
