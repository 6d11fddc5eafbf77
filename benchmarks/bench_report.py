"""`everydevice report` on a catalogue-sized run, beside merely parsing the file and beside junit2html."""

import random
import shutil
from xml.etree import ElementTree

from benchmarks.harness import Figure, python, side_by_side
from everydevice.model.cases import Case, End, Failure, Kind, Outcome, Run
from everydevice.model.names import CHECKS, DTYPE_GROUPS
from everydevice.results.jsonl import ResultsWriter

PARSE = "import json, sys; [json.loads(line) for line in open(sys.argv[1], 'rb')]"
OFFLINE = ("gpu", "quic", "background-networking", "component-update", "sync")
# Runs in the page: the time from a keystroke until the new view is laid out.
SEARCH = """(word) => {
  const box = document.querySelector("input"), start = performance.now();
  box.value = word;
  box.dispatchEvent(new Event("input", { bubbles: true }));
  document.body.offsetHeight;
  return (performance.now() - start) / 1000;
}"""


def figures(folder):
    for count in (200, 10_000, 100_000):
        cases = list(catalogue_cases(count))
        write_results(folder / "run.jsonl", cases)
        write_junit(folder / "run.xml", cases)
        yield from command_figures(folder, f"{count:,} cases")
        (folder / "ours.html").replace(folder / f"ours-{count}.html")
        (folder / "peer.html").replace(folder / f"peer-{count}.html")
    if chromium := shutil.which("chromium"):
        yield from browser_figures(folder, chromium)


def command_figures(folder, size):
    def report(source, output_format):
        arguments = ("report", source, "--format", output_format, "--output", f"ours.{output_format}")
        return python(folder, "-m", "everydevice", *arguments, status=(1,))

    from_junit, html, text, peer, floor = side_by_side(
        report("run.xml", "html"),
        report("run.jsonl", "html"),
        report("run.jsonl", "text"),
        python(folder, "-m", "junit2htmlreport", "run.xml", "peer.html"),
        python(folder, "-c", PARSE, "run.jsonl"),
    )
    yield Figure(f"HTML from results, {size}", html, "junit2html", peer, faster=2)
    yield Figure(f"HTML from JUnit, {size}", from_junit, "junit2html", peer, faster=2)
    yield Figure(f"Text, {size}", text, "json.loads of each line", floor)


def browser_figures(folder, chromium):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        flags = ["--no-first-run", *(f"--disable-{feature}" for feature in OFFLINE)]
        browser = driver.chromium.launch(executable_path=chromium, args=flags)

        def opener(name):
            def call():
                page = browser.new_page(offline=True)
                page.goto((folder / name).as_uri(), timeout=600_000)
                page.evaluate("document.body.offsetHeight")
                return page

            return call

        # junit2html's page of 100,000 cases takes too long to open for it to be timed on every run.
        names = ("ours-10000.html", "peer-10000.html", "ours-100000.html")
        ours, peer, large = side_by_side(*map(opener, names), rounds=1)
        yield Figure("Opening the page, 10,000 cases", ours, "junit2html's page", peer, faster=2)
        yield Figure("Opening the page, 100,000 cases", large, "10,000 cases", ours, within=10)
        page = opener(names[-1])()
        slowest = max(page.evaluate(SEARCH, word) for word in ("o", "op", "op7", "op77", "differs", ""))
        yield Figure("The slowest keystroke in its search", slowest, "opening it", large)


def write_junit(path, cases):
    suite = ElementTree.Element("testsuite", name="conform", tests=str(len(cases)))
    for case in cases:
        name = case.id.removeprefix("conform::")
        test = ElementTree.SubElement(suite, "testcase", classname="conform", name=name, time="0.01")
        if case.failures:
            ElementTree.SubElement(test, "failure", message=case.failures[0].message).text = case.detail
        elif case.reason:
            ElementTree.SubElement(test, "skipped", message=case.reason)
    ElementTree.ElementTree(suite).write(path, encoding="utf-8")


def catalogue_cases(count, seed=0):
    """Like a conformance run: about 5% fail, each mismatch with numbers of its own."""
    draw = random.Random(seed)
    places = [(c, d, t) for d in ("cpu", "sim") for t in DTYPE_GROUPS["all"] for c in CHECKS[:5]]
    for number in range(count):
        op, (check, device, dtype) = f"nn.functional.op{number // len(places)}", places[number % len(places)]
        fields = {"outcome": Outcome.PASSED, "judged": 24, "left_out": 0, "duration": draw.random() / 50}
        if check == "gradient" and "int" in dtype:
            fields = {"outcome": Outcome.SKIPPED, "reason": "integers have no gradient"}
        elif draw.random() < 0.05:
            error = draw.random()
            failure = Failure(Kind.NOT_IMPLEMENTED, f"{op} not implemented for {dtype}", "RuntimeError")
            if draw.random() < 0.7:
                message = f"output differs by {error:.4g} at index ({draw.randrange(99)}, 3); 1.2e-05 allowed"
                failure = Failure(Kind.WRONG_VALUE, message, sample="transposed", error=error)
            fields |= {
                "outcome": Outcome.FAILED,
                "failures": (failure,),
                "detail": f"{failure.message}\n" + "  x: float32 (4, 33), strides (1, 4), normal\n" * 10,
                "rerun": f"everydevice conform --device {device} --op {op} --dtype {dtype} --check {check}",
            }
        name = f"conform::{op}[{check}-{device}-{dtype}]"
        yield Case(id=name, device=device, dtype=dtype, check=check, **fields)


def write_results(path, cases):
    writer = ResultsWriter(path)
    for line in (Run(), *cases, End()):
        writer.write(line)
    writer.close()
