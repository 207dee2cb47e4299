import json
import re
import subprocess
import sys
from base64 import b64decode
from xml.etree import ElementTree

import matplotlib
import pytest

import emulator
from reports.figures.cluster import role_of
from reports.page import write_figures, write_page
from tests.reports.samples import search_of, validation_of

SMALL = "Qwen/Qwen3-0.6B"
MARKUP = "<i>$\\x$&amp;"
"""Short enough that no figure cuts it, and not a formula that matplotlib could set."""
PROMPT = '=SUM(A1)</p><script>throw 1</script><img src="missing.png">{{ 7 * 7 }}'


def shown(browser, path, width=1200):
    """The page's text, once it has opened cleanly."""
    visit = browser.open(path, width)
    assert (visit.requests, visit.errors) == ([], [])
    assert browser.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert browser.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert browser.evaluate("document.querySelectorAll('script, i').length") == 0
    return browser.evaluate("document.body.innerText")


def figure_text(path):
    images = re.findall(r"svg\+xml;base64,([^\"]+)", path.read_text(encoding="utf-8"))
    return [text for svg in images for text in ElementTree.fromstring(b64decode(svg)).itertext()]


def in_order(text, *parts):
    places = [text.index(part) for part in parts]
    return places == sorted(places)


def test_the_browser_notices_errors_and_requests(browser, tmp_path):
    (page := tmp_path / "bad.html").write_text(PROMPT)
    visit = browser.open(page)
    assert visit.requests == [(tmp_path / "missing.png").as_uri()]
    assert any("Uncaught" in error for error in visit.errors)


def test_a_racks_page_is_drawn_from_its_saved_result(browser, rack, superchip, tmp_path):
    saved, page = tmp_path / "rack.json", tmp_path / "rack.html"
    saved.write_text(rack.model_dump_json())
    assert superchip("report", saved, "--html", page)[:2] == (0, "")
    for width in (1200, 360):
        text = shown(browser, page, width)
        assert in_order(text, "72 GPUs of gb200-nvl72 serve", rack.bottleneck, "prefill step")
    assert browser.evaluate("document.images.length") == 11
    assert {"GPUs 52-55", "bubble", "dispatch", "NVLink", "71"} <= set(figure_text(page))
    assert page.stat().st_size < 1e6


def test_each_gpu_has_its_role(rack):
    assert role_of(rack.plan, 39).places == {"a": 39}
    role = role_of(rack.plan, 40 + 16 + 2 * 4 + 3)
    assert (role.pool, role.places) == ("prefill", {"r": 1, "s": 2, "a": 3})
    assert role_of(rack.plan, 72) is None


def test_users_text_stays_text(browser, tiny, tmp_path):
    model, chip, page = tmp_path / MARKUP, tmp_path / "chip.json", tmp_path / "run.html"
    model.mkdir()
    tiny().rename(model / "config.json")
    named = {"name": MARKUP}
    chip.write_text(json.dumps({"extends": "gh200", "gpu": named, "host_link": named} | named))
    options = {"random_weights": True, "provider": "numpy", "osl": 3}
    emulator.run(model, chip=chip, prompt=PROMPT, html=page, **options)
    text = shown(browser, page)
    assert PROMPT in text
    assert browser.evaluate("document.querySelector('h1').innerText") == str(model)
    assert figure_text(page).count(MARKUP) == 2


def test_a_searchs_page_gives_the_answer_first_and_marks_estimates(browser, one_gpu, tmp_path):
    search, page = search_of(one_gpu, MARKUP), tmp_path / "plan.html"
    write_page(search, page)
    text = shown(browser, page, 360)
    parts = ("Ranking", "Pareto front", "Why other layouts lost", f"full{MARKUP}")
    best = search.candidates[0]
    assert in_order(text, search.answer, *parts, best.command, best.launch["vllm"], "The winner")
    assert "5 more" in text
    assert {"Pareto front (estimates)", "simulated, misses a limit"} <= set(figure_text(page))


def test_a_validations_page(browser, tmp_path):
    write_page(validation_of(MARKUP), page := tmp_path / "validation.html")
    text = shown(browser, page)
    assert in_order(text, "TTFT 10.4%", "95.0%", "by chip", f"It does not fit{MARKUP}")
    assert figure_text(page).count(f"gb200-nvl72{MARKUP}") == 3


def test_results_compare_side_by_side(browser, one_gpu, rack, tmp_path):
    saved, page = tmp_path / f"{MARKUP}.json", tmp_path / "both.html"
    saved.write_text(search_of(one_gpu).model_dump_json())
    untimed = emulator.simulate(SMALL, mode="functional", requests=2)
    comparison = emulator.report(saved, rack, untimed, html=page)
    assert list(comparison.results) == [f"A ({MARKUP})", "B", "C"]
    ahead = one_gpu.metrics.output_throughput_per_gpu > rack.metrics.output_throughput_per_gpu
    assert f"{f'A ({MARKUP})' if ahead else 'B'} makes the most" in shown(browser, page)
    marked = "[...document.querySelectorAll('.marked')].map(cell => cell.innerText)"
    assert browser.evaluate(marked)[0] == f"{rack.metrics.output_throughput:,.0f}"


@pytest.mark.parametrize(
    ("options", "answer"),
    [
        ({"mode": "functional", "gpus": 1000}, "nothing was timed"),
        ({"isl": 100_000}, "No request could be served"),
        ({"osl": 1, "mode": "hybrid", "kv_offload_gb": 1, "disk_offload_gb": 1}, "first token"),
    ],
)
def test_a_notebook_shows_results_with_little_in_them(options, answer):
    html = emulator.simulate(SMALL, requests=1, **options)._repr_html_()
    assert answer in html
    assert "<body" not in html


def test_a_notebook_shows_other_records_as_tables(one_gpu):
    assert re.search(r"completed</th>\D*320\b", one_gpu.metrics._repr_html_())
    assert "<i>" not in validation_of(MARKUP).slices[1]._repr_html_()


def test_figures_are_saved_and_repeat_whatever_the_callers_style(tmp_path):
    write_figures(validation_of(), tmp_path / "first")
    with matplotlib.rc_context({"font.size": 30, "axes.grid": True}):
        write_figures(validation_of(), tmp_path / "second")
        assert matplotlib.rcParams["font.size"] == 30
    first, second = (
        {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()}
        for name in ("first", "second")
    )
    assert set(first) == {
        f"{n}.{k}" for n in ("ttft", "tpot", "throughput") for k in ("png", "svg")
    }
    assert first["ttft.png"].startswith(b"\x89PNG")
    assert first == second


def test_only_a_page_loads_matplotlib_and_jinja():
    code = (
        f"import sys, emulator, reports.summaries; emulator.report(emulator.simulate('{SMALL}'));"
        "print({'matplotlib', 'jinja2'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
