import json
from html.parser import HTMLParser


class Page(HTMLParser):
    """The elements of a page, its text, and the cells of its tables."""

    def __init__(self, html):
        super().__init__()
        self.elements, self.texts, self.rows = [], [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))
        if tag == "tr":
            self.rows.append([])

    def handle_data(self, data):
        if data.strip():
            self.texts.append(data.strip())
            if self.lasttag in ("td", "th"):
                self.rows[-1].append(data.strip())

    @property
    def text(self):
        return "\n".join(self.texts)

    def count(self, name):
        return sum(tag == name for tag, _ in self.elements)


def report(run, folder, *arguments):
    """What `synth report --json` prints, and the page."""
    result = run("report", *arguments, "--effort", "low", "-o", folder / "report.html", "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout), Page((folder / "report.html").read_text(encoding="utf-8"))


def allreduce_log(times_us):
    """What all_reduce_perf prints, for a time at each size."""
    rows = (
        f"{size:12} {size // 4:12} float sum -1" + f" {time:8.2f} 1.00 1.00 0" * 2
        for size, time in times_us.items()
    )
    return "\n".join(["[1,0]<stdout>:# Collective test starting: all_reduce_perf", *rows, ""])
