import codecs
import random
import subprocess
import sys
from dataclasses import replace

import pytest

import synth
from synth.files import data_folder
from synth.report import contents
from synth.report.bandwidth import SIZES
from synth.report.traffic import traffic_of
from synth.report.verdict import headline
from synth.targets.registry import target_for
from synth.units import format_interval, format_time
from tests.report.helpers import allreduce_log, report

HOSTILE = "<img src=x onerror=alert(1)>$\\frac{$&\"'"


@pytest.fixture(scope="module")
def ring(tmp_path_factory):
    path = tmp_path_factory.mktemp("plans") / "ring.xml"
    plan = synth.plan("ndv4", "allreduce", "1MB", algorithm="ring", effort="low")
    plan.write(path)
    return path, plan


def test_without_files_the_page_has_a_tuned_table_and_a_plan(run, tmp_path):
    printed, page = report(run, tmp_path, "ring:4", "--collective", "allgather", "--size", "64K")
    assert (printed["collectives"], len(printed["plans"]), printed["warnings"]) == (["allgather"], 1, [])
    assert page.count("svg") == 5
    assert {"Predicted: synth, tuned for msccl", "Predicted: NCCL", "Stage by stage", "Thread blocks"} <= {
        *page.texts
    }
    assert ["Call", "allgather of 64 KiB"] in page.rows
    assert "Nothing here is measured" in page.text
    assert page.texts[page.texts.index("ring:4") + 1] == printed["verdict"]
    assert "Healthy" not in page.texts


def test_files_are_known_by_content_and_the_page_repeats_and_stands_alone(run, tmp_path, ring):
    plan, log = tmp_path / "plan.log", tmp_path / "log.xml"
    plan.write_bytes(ring[0].read_bytes())
    log.write_bytes(codecs.BOM_UTF16_LE + allreduce_log({8: 9, 1024: 10, 1 << 20: 40}).encode("utf-16-le"))
    printed, page = report(run, tmp_path, "ndv4", plan, log)
    assert (printed["plans"], printed["measured_points"]) == (["plan.log"], 4)
    assert {"Measured: log.xml", "Predicted: plan.log"} <= {*page.texts}
    facts = {row[0]: row[-1] for row in page.rows}
    assert facts["Predicted time"].startswith(format_time(ring[1].time_us))
    assert facts["Lower bound"] == format_time(ring[1].bound_us)
    assert facts["80% interval"] == format_interval(ring[1].time_low_us, ring[1].time_high_us)
    assert (facts["Target"], printed["targets"]) == ("msccl", ["msccl"])
    assert facts["Predicted for NCCL"] == format_time(ring[1].baseline_us)

    links = [
        value for _, keys in page.elements for key, value in keys.items() if key.endswith(("href", "src"))
    ]
    assert links and all(link.startswith(("#", "data:image/png")) for link in links)
    first = (tmp_path / "report.html").read_bytes()
    report(run, tmp_path, "ndv4", plan, log)
    assert (tmp_path / "report.html").read_bytes() == first


def test_names_stay_text(run, tmp_path, ring):
    cluster, plan = tmp_path / f"{HOSTILE}.toml", tmp_path / "_$x^$<b>\x01\udcff.xml"
    cluster.write_text('format = 1\nnode = "ndv4"\nassumptions = ["</td><script>alert(1)</script>"]\n')
    plan.write_bytes(ring[0].read_bytes())
    _, page = report(run, tmp_path, cluster, plan)
    assert page.count("script") == page.count("img") == page.count("b") == 0
    assert {HOSTILE, "</td><script>alert(1)</script>", "Predicted: _$x^$<b>\ufffd\ufffd.xml"} <= {*page.texts}


def test_plans_without_thread_blocks_say_so(run, tmp_path):
    for target in ("mscclpp", "schedule"):
        synth.plan("ring:4", "allgather", "1MB", target=target, effort="low").write(tmp_path / target)
    printed, page = report(run, tmp_path, "ring:4", tmp_path / "mscclpp", tmp_path / "schedule")
    assert page.texts.count("Stage by stage") == page.texts.count("Link load") == 2
    assert ["no timeline" in note for note in printed["warnings"]] == [False, True, True]
    assert "links alone" in printed["warnings"][0]
    assert printed["targets"] == ["mscclpp", "schedule"]


def test_an_uneven_exchange_is_drawn_at_its_own_size(run, tmp_path):
    matrix = [[0, 1 << 20, 0], [4096, 0, 0], [0, 4096, 0]]
    synth.plan("ring:3", "alltoallv", matrix=matrix, effort="low").write(tmp_path / "moe.json")
    printed, page = report(run, tmp_path, "ring:3", tmp_path / "moe.json")
    assert printed["collectives"] == []
    assert ["Call", "alltoallv of 1 MiB"] in page.rows


def test_faults_are_drawn_and_slow_work_is_warnings_aloud(run, tmp_path, monkeypatch):
    monkeypatch.setattr(contents, "MAX_SWEPT_RANKS", 8)
    monkeypatch.setattr("synth.report.plans.MAX_SIMULATED_TRANSFERS", 10)
    cluster = data_folder("topologies") / "examples" / "faults.toml"
    printed, page = report(run, tmp_path, cluster, "--collective", "allgather", "--size", "24K")
    assert {"slowed", "dead", "node without ranks", "Thread blocks", *printed["warnings"]} <= {*page.texts}
    assert ["node2/nic0", "50%"] in page.rows
    assert "tuned plans for allgather are left out" in printed["warnings"][0]
    assert "is not simulated" in printed["warnings"][1]
    assert page.texts.count("With its faults") == page.texts.count("Healthy") == 2
    healthy_us = synth.cost(synth.cluster(cluster).healthy(), "nccl:allgather", "24K")[0].time_us
    assert ["Healthy", format_time(healthy_us)] in [row[:2] for row in page.rows]


def test_a_job_has_the_figures_of_synth_job_with_and_without_faults(run, tmp_path):
    cluster, job = tmp_path / "site.toml", tmp_path / f"{HOSTILE}.toml"
    cluster.write_text('format = 1\nnode = "ndv4"\nnodes = 2\n[faults]\n"node1/nic0" = 0.25\n')
    job.write_text('format = 1\n[[calls]]\ncollective = "allgather"\ngroups = ["0,8"]\nsize = "64MB"\n')
    printed, page = report(run, tmp_path, cluster, "--job", job, "--target", "torch")
    assert [printed[key] for key in ("jobs", "targets", "plans")] == [[HOSTILE], ["torch", "nccl"], []]
    assert f"Job: {HOSTILE}" in page.texts and page.count("img") == 0
    for state, each in {"With its faults": cluster, "Healthy": synth.cluster(cluster).healthy()}.items():
        plan = synth.job(each, job, target="torch", effort="low")
        row = [state, format_time(plan.baseline_us), format_time(plan.time_us)]
        assert row in [cells[-5:-2] for cells in page.rows]
        assert (format_time(plan.time_us) in printed["verdict"]) == (each is cluster)


def test_a_job_sets_the_nodes_of_an_ideal_cluster(run, tmp_path):
    job = tmp_path / "job.toml"
    job.write_text(
        'format = 1\n[layout]\ndp = 16\n[[calls]]\ncollective = "alltoall"\ngroups = "dp"\nsize = "1G"\n'
    )
    printed, page = report(run, tmp_path, "ndv4", "--job", job, "--ideal", "--target", "nccl")
    time_us = synth.job("ndv4", job, ideal=True, target="nccl", effort="low").time_us
    assert (
        printed["verdict"].startswith("There is nothing to gain")
        and format_time(time_us) in printed["verdict"]
    )
    assert "16 A100 GPUs in 2 nodes" in page.text


def gathered(cluster, *files, collective=None):
    settings = {"collective": collective, "size": None, "target": None, "effort": "low"}
    return contents.gather(synth.cluster(cluster), files, progress=lambda *_: None, **settings)


def test_a_faulty_plan_is_kept_under_a_warning(tmp_path, ring):
    (tmp_path / "wrong.xml").write_text(ring[0].read_text().replace('type="rrs"', 'type="rcs"', 1))
    found = gathered("ndv4", tmp_path / "wrong.xml")
    assert found.warnings == [f"wrong.xml is faulty: {found.subjects[0].faults[0]}"]
    assert headline(found) == "wrong.xml is faulty: do not run it."
    assert not found.charts[0].winner.any()


def test_a_schedule_stands_in_for_a_plan_that_the_target_cannot_hold(monkeypatch):
    def refuse(*_):
        raise synth.LimitError("The limit is 1.")

    monkeypatch.setattr(type(target_for("msccl")), "max_peers", refuse)
    monkeypatch.setattr(contents, "MAX_SWEPT_RANKS", 0)
    found = gathered("ring:3", collective="allgather")
    assert found.warnings[0].endswith("priced on links alone. The limit is 1.")
    assert [subject.target.name for subject in found.subjects] == ["schedule"]
    assert headline(found).endswith("so no gain is claimed.")


@pytest.mark.parametrize(
    "share, verdict",
    [
        (1.1, "No plan on this page is predicted to be quicker than NCCL."),
        (0.9, "up to 1.11x as fast as NCCL, for allreduce of 1 KiB. That is too close to call: measure it."),
        (0.5, "up to 2.00x as fast as NCCL, for allreduce of 1 KiB."),
    ],
)
def test_the_verdict_is_as_sure_as_the_interval(ring, share, verdict):
    found = gathered("ndv4", ring[0])
    (chart,) = found.charts
    line = replace(chart.lines[0], time_us=share * chart.stock_us, selected=SIZES == 1024)
    assert headline(replace(found, charts=[replace(chart, lines=[line])])).endswith(verdict)


def test_one_gpu_still_has_a_page(run, tmp_path):
    printed, page = report(run, tmp_path, "ndv4", "--ranks", "3")
    assert printed["collectives"] == printed["warnings"] == []
    assert "sends nothing" in page.text


def test_a_public_plan_and_its_measurements(run, tmp_path, corpus):
    files = "plans/ndv5_ar-2m.xml.gz", "h100_ndv5-msccl_1x8_allreduce.csv"
    printed, page = report(run, tmp_path, "ndv5", *(corpus / "measurements" / name for name in files))
    assert printed["measured_points"] > 10
    assert ["Call", "allreduce of 2 MiB"] in page.rows


def test_bad_input_names_its_cause_and_leaves_no_page(run, tmp_path, ring):
    (tmp_path / "notes.txt").write_text("hello")
    cases = {
        "ring.xml: The plan is for 8 ranks": ("--nodes", 2, ring[0]),
        "notes.txt has no rows": (tmp_path / "notes.txt",),
        "Cannot read": (tmp_path / "missing",),
        "needs its traffic": ("--collective", "alltoallv"),
        "Cannot read the size": ("--size", "large"),
        "Give 1 to 64 jobs": ("--tp", 8),
    }
    for message, arguments in cases.items():
        result = run("report", "ndv4", *arguments, "-o", tmp_path / "report.html")
        assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
    assert not (tmp_path / "report.html").exists()


def test_damaged_plans_end_in_figures_or_an_error(tmp_path):
    cluster, chance, path, refused = synth.cluster("ring:3"), random.Random(0), tmp_path / "file", 0
    synth.plan(cluster, "allreduce", "3K", effort="low").write(path)
    sound = path.read_bytes()
    digits = [place for place, byte in enumerate(sound) if byte in b"0123456789"]
    for _ in range(150):
        content = bytearray(sound)
        content[chance.choice(digits)] = chance.choice(b"0129-<")
        path.write_bytes(content)
        try:
            subject = contents._read(cluster, path, "file", None, None)
            assert traffic_of(cluster, subject.sends(), subject.size_bytes).phases
            assert (
                subject.target.timeline(cluster, subject.program, subject.size_bytes, 10**5).end_us.max() > 0
            )
        except synth.SynthError:
            refused += 1
    assert 0 < refused < 150


def test_without_matplotlib_the_error_names_the_extra(tmp_path):
    script = "import sys; sys.modules['matplotlib'] = None; from synth.cli import main; main()"
    command = [sys.executable, "-c", script, "report", "ndv4", "-o", tmp_path / "report.html"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 2
    assert "extra `report`" in result.stderr
