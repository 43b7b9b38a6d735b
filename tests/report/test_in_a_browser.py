"""Every kind of report in Chromium: on a phone, and on paper."""

import json
import re
import shutil
import subprocess
from html import unescape

import pytest

import fedlpl
from fedlpl.report import delivery

BROWSER = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not BROWSER, reason="no Chromium on the PATH")]

NAMES = ["<script>document.title='ran'</script>", "=1+1", r"\input{x}"]
# A report runs no script, so a page around it takes the measures.
PHONE = """<iframe src="report.html" width="360" height="740" onload="measure(this)"></iframe>
<script>function measure(frame) {
  const page = frame.contentDocument, grid = page.querySelector('.grid');
  document.body.textContent = JSON.stringify({
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    bottom: grid.getBoundingClientRect().bottom,
    cells: [...grid.querySelectorAll('td')].map(cell => cell.innerText),
    first: grid.innerText + page.querySelector('.findings').innerText,
    broken: [...page.images].filter(image => !image.naturalWidth).length,
    scripts: page.scripts.length,
    text: page.body.innerText,
  });
}</script>"""


@pytest.fixture
def browser(isolated, tmp_path):
    def run(*words):
        quiet = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"]
        sandbox = ["--no-sandbox"]  # inside the namespace it runs as root
        own = [f"--user-data-dir={tmp_path / 'profile'}", "--allow-file-access-from-files"]
        command = [*isolated, BROWSER, *quiet, *sandbox, *own, *map(str, words)]
        return subprocess.run(
            command, capture_output=True, text=True, check=True, timeout=300
        ).stdout

    return run


def saved(root, tmp_path, kind):
    stored = root / f"tests/fixtures/{kind}-format-1.json"
    result = (fedlpl.Benchmark if kind == "benchmark" else fedlpl.Result).load(stored)
    if kind == "assessment":
        result = result.model_copy(update={"sites": (NAMES * 10)[: len(result.sites)]})
    return delivery.save(result, tmp_path / "out", False)


@pytest.mark.parametrize("kind", ["assessment", "result", "comparison", "benchmark"])
def test_it_fits_a_phone_and_opens_with_the_grid_in_plain_words(root, tmp_path, browser, kind):
    (file := saved(root, tmp_path, kind) / "phone.html").write_text(PHONE)
    body = re.search("<body>(.*)</body>", browser("--dump-dom", file.as_uri()), re.DOTALL)[1]
    seen = json.loads(unescape(body))
    assert (seen["overflow"], seen["broken"], seen["scripts"]) == (0, 0, 0)
    assert seen["bottom"] < 740
    assert all(re.match(r"[✗✓○?–] [a-z]|-?\d", cell) for cell in seen["cells"])  # not color alone
    assert not re.search(r"\bbits\b|ε", seen["first"])
    assert kind != "assessment" or all(name in seen["text"] for name in NAMES)


def test_an_assessment_prints_to_a_few_pages(root, tmp_path, browser):
    page = saved(root, tmp_path, "assessment") / "report.html"
    browser(f"--print-to-pdf={tmp_path / 'page.pdf'}", page.as_uri())
    assert 1 <= len(re.findall(rb"/Type\s*/Page\b", (tmp_path / "page.pdf").read_bytes())) <= 4
