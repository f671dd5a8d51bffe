"""report.html: what it shows, and that nothing in a result becomes markup."""

import os
import shutil
import subprocess
import time
from html.parser import HTMLParser

import pytest

from infercts.results.files import write_result
from infercts.results.report import as_html, plots
from suite.selftest.results.made_up import case, result, stack, waiver

pytestmark = pytest.mark.selftest

HOSTILE = '"></pre></title></svg><script>document.title="run"</script><img src=x.png>{{ 7*7 }}'
FIGURES = {"microseconds": 40, "floor_microseconds": 30, "logged_mib": 200, "estimated_mib": 203}


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.addresses, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("href", "src")]

    def handle_data(self, data):
        self.text += data


def hostile_report():
    cases = [
        case(id=f"{HOSTILE}1", operation=HOSTILE, bound_used=0.5, figures=FIGURES),
        case("failed", f"{HOSTILE}2", reason=f"{HOSTILE}\x1b[2J", rerun=HOSTILE),
        case("skipped", f"{HOSTILE}3", reason=HOSTILE),
    ]
    waivers = [waiver(HOSTILE, reason=HOSTILE, link="javascript:alert(1)"), waiver()]
    own = stack(name=HOSTILE, backend=HOSTILE, switches={HOSTILE: HOSTILE})
    return as_html(result(*cases, stack=own, waivers=waivers, problems=[HOSTILE]))


def assert_inert(html):
    page = Page(html)
    assert not page.tags & {"script", "img", "link"}
    assert page.addresses == ["https://example.com/1"]
    assert f"{HOSTILE}\\x1b[2J" in page.text


def test_text_stays_text():
    assert_inert(hostile_report())


def test_text_stays_text_in_chromium(tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    (tmp_path / "report.html").write_text(hostile_report())
    flags = "headless disable-gpu no-first-run disable-background-networking disable-quic"
    flags += " disable-component-update disable-sync dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    options = [f"--{flag}" for flag in flags.split()] + [f"--user-data-dir={tmp_path / 'profile'}"]
    launch = [chromium, *options, (tmp_path / "report.html").as_uri()]
    shown = subprocess.run(launch, capture_output=True, text=True, timeout=300, check=True)
    assert_inert(shown.stdout)


def test_verdict_and_stack_come_first_and_plots_need_figures():
    headings = [
        "<h1>nonconformant",
        "Stack",
        "Cases",
        "Failures",
        "Error margins",
        "Speed",
        "Estimated",
    ]
    html = hostile_report()
    places = [html.index(text if "<" in text else f"<h2>{text}") for text in headings]
    assert places == sorted(places)
    plain = as_html(result(case()))
    assert not [text for text in headings[3:] if f"<h2>{text}" in plain]


def test_a_result_says_what_its_own_release_did_not_test():
    html = as_html(result(case(), not_tested=["GEMM", "interconnect", "llama: collectives"]))
    assert "<b>Not tested:</b> GEMM; interconnect.</p>" in html
    assert html.count("llama: collectives") == 1


def test_top_of_the_page_has_each_subject_and_is_true_of_waived_failures():
    cases = case(), case("failed", "b")
    for own in stack(), stack(None):
        top = as_html(result(*cases, stack=own, waivers=[waiver("b")])).partition("</header>")[0]
        assert "<th>sconv</th>" in top
        assert "1 of 2 cases passed (1 on the card), 1 waived" in top
        assert "All that ran passed" not in top


def test_plots_show_the_figures():
    cases = [case(bound_used=share) for share in (0.0, 0.52, 0.54, 1.0)]
    cases += [case(figures=FIGURES), case(figures=dict.fromkeys(FIGURES, 0))]
    (histogram,), (speed,) = plots.margins(cases), plots.speeds(cases)
    assert {n: count for n, count in enumerate(histogram.counts) if count} == {0: 1, 10: 2, 19: 1}
    assert speed.share == 0.75
    (point,) = plots.memory(cases).points
    assert (point.x, point.error) == pytest.approx((0.30103, 0.015))


def test_100_000_cases_report_in_seconds(tmp_path):
    outcomes = ["passed"] * 8 + ["failed", "skipped"]
    cases = [
        case(outcomes[n % 10], f"suite/s{n % 7}/t.py::t[{n}]", bound_used=n / 1e5, figures=FIGURES)
        for n in range(100_000)
    ]
    began = time.process_time()
    write_result(result(*cases, waivers=[waiver("*[9*]")]), tmp_path)
    assert time.process_time() - began < 30
    assert (tmp_path / "report.html").stat().st_size < 2**20
