"""The published tables follow from the measurements that are kept beside them."""

import json
import re
from pathlib import Path

import pytest

from cbs_jax.report.wording import PILOT_ACCURACY
from experiments import intervals, language_model
from experiments.benchmark import rounds, tables
from experiments.commands import __main__ as commands
from experiments.commands import transformer
from experiments.gpu_program import __main__ as gpu_program
from experiments.gpu_program.compiler import Dump
from experiments.laws import ladder, simulation
from experiments.plans import transformer as planned
from experiments.plans import verdicts
from experiments.ramps import __main__ as ramps
from experiments.spend import __main__ as spend
from experiments.suite import coverage, scoring
from experiments.suite.sweeps import Reference
from experiments.suite.workloads import workloads

ROOT = Path(__file__).parents[1]
RECORDS = ROOT / "experiments"
RESULTS = RECORDS / "results"


def assert_published(markdown, *pages):
    published = {line for page in pages for line in page.read_text().splitlines()}
    assert set(markdown.splitlines()) <= published


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", sorted(RECORDS.rglob("*.md")), ids=lambda page: str(page.relative_to(RECORDS))
)
def test_a_records_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https:)([^)]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_benchmarks_tables():
    measured = json.loads((RESULTS / "benchmark/cpu.json").read_text())
    pages = RECORDS / "benchmark/README.md", RESULTS / "benchmark/cpu.md"
    assert_published(tables.tables(measured), *pages)


def test_the_transformers_tables():
    assert_published(language_model.results_table(), RECORDS / "language_model.md")
    measured = json.loads((RESULTS / "benchmark/transformer.json").read_text())
    assert_published(transformer.markdown(measured), RECORDS / "benchmark/README.md")


def test_the_record_of_the_laws():
    page = RECORDS / "laws/README.md"
    assert_published(simulation.markdown(json.loads(simulation.RESULTS.read_text())), page)
    assert_published(ladder.markdown(), page)


def test_a_simulated_law_still_gets_its_kept_prediction():
    kept = json.loads(simulation.RESULTS.read_text())
    for place, design in enumerate(simulation.DESIGNS):
        found = simulation.trial(design, simulation.FIRST_SEED + place * simulation.TRIALS)
        for name, ratios in kept[design][0].items():
            assert found[name] == pytest.approx(ratios, rel=0.02)


def test_the_record_of_the_ramps():
    assert_published(ramps.markdown(), RECORDS / "ramps/README.md")


def test_the_readmes_record_of_the_ramps_is_the_measured_one():
    cosine, wsd = re.findall(r"Median\*\* \| \w+ \| \*\*(\d+%)", ramps.markdown())[:2]
    shown = " ".join((ROOT / "README.md").read_text().split())
    assert f"median of {cosine} of the steps with a cosine, and {wsd} with" in shown


def suite():
    """In the order of the published tables."""
    development, held_out = workloads("", None)
    return [Reference.read(RESULTS / f"suite/{x.name}.json") for x in development + held_out]


def held_out_record(method):
    """Its good picks, its median cost and its highest, as the table has them."""
    row = re.search(rf"^\| `{method}` \| held out \| (.*)", scoring.tables(suite()), re.M)
    good, cost, *_ = row[1].split(" | ")
    return good, *(float(x) for x in re.findall(r"[\d.]+", cost))


def test_the_suites_tables_and_the_record_that_estimate_prints():
    assert_published(scoring.tables(suite()), RECORDS / "suite/README.md")
    assert held_out_record("estimate")[0].partition(" (")[0] in PILOT_ACCURACY


@pytest.mark.slow
def test_the_published_coverage_of_held_out_budgets():
    # The whole table takes minutes, and needs MLPerf's runs.
    budgets = [x for x in suite() if x.held_out and x.fixed_budget]
    row = next(x for x in coverage.tables(budgets).splitlines() if "budget, held out" in x)
    assert_published(row, RECORDS / "intervals.md")


def test_the_simulated_coverage():
    measured = json.loads(intervals.RESULTS.read_text())
    assert_published(intervals.markdown(measured), RECORDS / "intervals.md")


def test_the_benchmark_refuses_contenders_whose_losses_differ():
    rounds.check_losses({"ours": [2.0, 1.5], "theirs": [2.0, 1.51]})
    with pytest.raises(RuntimeError, match="same model"):
        rounds.check_losses({"ours": [2.0, 1.5], "theirs": [2.01, 1.5]})


def test_the_whole_commands_tables():
    measured = commands.markdown(json.loads((RESULTS / "benchmark/commands.json").read_text()))
    assert_published(measured, RECORDS / "benchmark/README.md")


def test_the_readmes_record_of_the_search_is_the_measured_one():
    good, median, _ = held_out_record("search")
    assert f"in {good.partition(' (')[0]} trials" in (ROOT / "README.md").read_text()
    assert median == pytest.approx(1 / 4, abs=0.02)


def test_the_record_of_the_ladders_and_its_headline():
    assert_published(spend.markdown(), RECORDS / "spend/README.md")
    assert_published(spend.markdown().partition("\n\n")[0], ROOT / "README.md")


def test_the_record_of_the_planned_run():
    kept = json.loads(planned.RESULTS.read_text())
    assert_published(planned.markdown(kept), RECORDS / "plans/README.md")


@pytest.mark.slow
def test_the_record_of_the_verdicts():
    assert_published(verdicts.markdown(), RECORDS / "plans/README.md")


def test_the_count_of_a_gpus_kernels_and_waits_follows_its_loops():
    thunks = """\
001: kCopy  [source] kCopy
002: kWhile [prev=001]
condition:
    No thunks.  body:
    003: kWhile [source]
condition:
        004: kCustomKernel [source] compare
      body:
        000: kCommandBuffer [source]
            005: kCustomKernel [source] add
            006: kGemm [prev=005] product
    007: kConditional [prev=003]
      branch_0:
        008: kCopy [source] kCopy
009: kCustomKernel [prev=002] last
"""
    names = 'profile_annotation: "outer"\n thunk_id: 2\nprofile_annotation: "inner"\n thunk_id: 3'
    hlo = '%inner = (s32[]) while(%x), backend_config={"known_trip_count":{"n":"5"}}'
    assert Dump(thunks, names, hlo).counts() == (2, 1)
    assert Dump(thunks, names, hlo).counts([3]) == (2 + 3 * (5 * 2 + 1), 4 + 3)
    assert Dump(thunks, names, "").counts([1, 5]) == (2 + 6 + 5 * 2 + 1, 2 + 6 + 1)


def test_the_gpus_table_and_its_guard():
    cases = json.loads(gpu_program.RECORDED.read_text())["cases"]
    assert_published(gpu_program.markdown(cases), RECORDS / "benchmark/README.md")
    assert not gpu_program.changes(cases, cases)
    for change in {"host_reads_per_step": 0.2}, {"kernels_per_step": 0}:
        assert gpu_program.changes([cases[0] | change], cases)
