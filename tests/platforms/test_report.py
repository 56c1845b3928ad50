"""report.html in Firefox, driven over WebDriver on loopback."""

import base64
import json
import re
import shutil
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import pytest

from tests.evaluation.conftest import distinct, printed
from tests.support import reports, tiny
from tests.support.children import train
from tests.support.servers import free_port, serving
from xlatune.metrics.report import write_report
from xlatune.utils.storage import locate

FIREFOX, DRIVER = shutil.which("firefox"), shutil.which("geckodriver")
pytestmark = pytest.mark.skipif(not (FIREFOX and DRIVER), reason="needs firefox and geckodriver")
# It resolves no name and fetches nothing of its own accord.
OFFLINE = {
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "services.settings.server": "data:,#remote-settings-dummy/v1",
    "app.normandy.enabled": False,
    "app.update.disabledForTesting": True,
    "browser.region.network.url": "",
    "browser.safebrowsing.malware.enabled": False,
    "browser.safebrowsing.phishing.enabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "dom.push.connection.enabled": False,
    "extensions.update.enabled": False,
    "media.gmp-manager.updateEnabled": False,
}


class Browser:
    def __init__(self, port):
        self._port, self._session = port, ""
        binary = next(Path(FIREFOX).parent.glob("FirefoxApp/firefox"), FIREFOX)  # conda-forge's is behind a script
        options = {"binary": str(binary), "args": ["-headless"], "prefs": OFFLINE}
        self._session = "/" + self.ask("", capabilities={"alwaysMatch": {"moz:firefoxOptions": options}})["sessionId"]

    def ask(self, command, method="POST", **body):
        with closing(HTTPConnection("127.0.0.1", self._port, timeout=120)) as connection:
            content = json.dumps(body) if method == "POST" else None
            connection.request(
                method, f"/session{self._session}{command}", content, {"Content-Type": "application/json"}
            )
            answer = connection.getresponse()
            value = json.load(answer)["value"]
        assert answer.status == 200, value
        return value

    def open(self, path, width=1200):
        self.ask("/window/rect", width=width, height=900)
        self.ask("/url", url=path.as_uri())

    def value(self, expression):
        script = f"const all = query => [...document.querySelectorAll(query)]; return {expression}"
        return self.ask("/execute/sync", script=script, args=[])

    def close(self):
        self.ask("", "DELETE")


@pytest.fixture(scope="module")
def browser():
    port, prefix = free_port(), Path(FIREFOX).parents[1]
    variables = ["MOZ_DISABLE_NONLOCAL_CONNECTIONS=1"]
    if (prefix / "conda-meta").exists():  # that build does not look for the libraries beside it
        variables.append(f"LD_LIBRARY_PATH={prefix}/lib")
    command = ["env", *variables, DRIVER, "--host=127.0.0.1", f"--port={port}", "--websocket-port=0"]
    with serving(command, port), closing(Browser(port)) as opened:
        yield opened


def report_in(folder, **options):
    text = reports.full_folder(folder, **options)
    write_report(locate(str(folder)))
    return folder / "report.html", text


def test_the_users_text_stays_text_even_without_the_content_policy(browser, tmp_path):
    path, text = report_in(tmp_path)
    unguarded, count = re.subn(r'<meta http-equiv="Content-Security-Policy".*', "", path.read_text())
    assert count == 1
    path.write_text(unguarded)
    browser.open(path)
    browser.value("all('details').forEach(one => one.open = true)")
    shown = browser.value("document.body.innerText")
    assert [place for place, said in text.items() if said not in shown] == []
    assert browser.value("document.title") == f"{text['run']}: fine-tuning report"
    assert f"eval_{text['set']}_loss" in browser.value("all('.legend bdi').map(one => one.textContent)")
    assert browser.value("all('script, img, iframe, [src], [href]:not([href^=\"data:\"])').length") == 0
    assert not re.search(r"url\(|@import", browser.value("all('style').map(one => one.textContent).join()"))


def test_the_content_policy_stops_a_script_that_got_in(browser, tmp_path):
    path, _ = report_in(tmp_path, markup="")
    path.write_text(path.read_text().replace("<main>", "<main><script>document.title = 'ran'</script>"))
    browser.open(path)
    assert browser.value("[all('script').length, document.title]") == [1, "run: fine-tuning report"]


@pytest.mark.parametrize("width", [1200, 500])
def test_the_curves_are_drawn_and_nothing_overflows(browser, tmp_path, width):
    browser.open(report_in(tmp_path)[0], width)
    (tmp_path / "report.png").write_bytes(base64.b64decode(browser.ask("/moz/screenshot/full", "GET")))  # to look at
    assert browser.value("document.documentElement.scrollWidth <= document.documentElement.clientWidth")
    drawn = browser.value(
        """all('svg path').map(line => {
            const [curve, chart] = [line, line.ownerSVGElement].map(one => one.getBoundingClientRect());
            return [curve.width / chart.width, curve.top >= chart.top && curve.bottom <= chart.bottom,
                    getComputedStyle(line).stroke];
        })"""
    )
    assert len(drawn) == 10
    assert all(0.6 < share < 1 and is_inside and stroke.startswith("rgb") for share, is_inside, stroke in drawn)


@pytest.fixture(scope="module")
def of_several(settings, tmp_path_factory):
    """The pages of a sweep and of its comparison, with markup in its settings and its data."""
    records = distinct(0, 12)
    for record in records:
        record["messages"][0]["content"] += reports.MARKUP
    data = tiny.write_jsonl(tmp_path_factory.mktemp("data") / "data.jsonl", records)
    own = {"dataset_name": data, "eval_fraction": 3, "eval_steps": 1, "max_length": 384, "backend": "cpu"}
    output = train(settings(sweep={"system_prompt": [reports.MARKUP, "brief"]}, **own)).output_dir
    printed("compare", output, "--generate", "--max_new_tokens=8")
    return Path(output)


@pytest.mark.parametrize("width", [1200, 500])
@pytest.mark.parametrize("page", ["report.html", "comparison.html"])
def test_the_pages_of_several_models(browser, of_several, tmp_path, page, width):
    unguarded = re.sub(r'<meta http-equiv="Content-Security-Policy".*', "", (of_several / page).read_text())
    (path := tmp_path / page).write_text(unguarded)
    browser.open(path, width)
    browser.value("all('details').forEach(one => one.open = true)")
    (tmp_path / "page.png").write_bytes(base64.b64decode(browser.ask("/moz/screenshot/full", "GET")))  # to look at
    shown = browser.value("document.body.innerText")
    assert "<img src=x.png> &amp; {{ 7*7 }}" in shown and "trial-2" in shown and "flattered" in shown
    assert browser.value("all('script, img, iframe, [src]').length") == 0 and browser.value("document.title") != "ran"
    assert browser.value("document.documentElement.scrollWidth <= document.documentElement.clientWidth")
    assert len({*browser.value("all('svg path').map(line => getComputedStyle(line).stroke)")}) == 2
