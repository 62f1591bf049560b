import json
from pathlib import Path

from tests.report import scans


def test_report_writes_every_figure_and_table(cli):
    scans.save(scans.make_scan(scans.make_runs("../adam", seeds=1)), Path("scan"))
    code, out, err = cli("report", "scan", "--out", "paper", "--json")
    assert (code, err) == (0, "")
    document = json.loads(out)
    assert (Path(document["page"]), document["finished"]) == (Path("paper/report.html"), True)
    files = set(map(Path, document["files"]))
    assert files == set(Path("paper").rglob("*.*"))

    def names(pattern):
        return {file.stem.split("-")[0] for file in files if file.match(pattern)}

    figures = {"scaling", "steps", "sfo", "tradeoff", "time", "targets", "loss", "statistics"}
    assert names("figures/*.png") == names("figures/*.pdf") == figures | {"theory", "bound"}
    tables = {"answers", "steps", "fits", "targets", "time", "accuracy", "statistics", "theory"}
    assert names("tables/*.csv") == names("tables/*.tex") == tables
    pdf = Path("paper/figures/steps.pdf").read_bytes()
    assert pdf.startswith(b"%PDF")
    assert b"/Type3" not in pdf
    assert 'id="bound"' in Path(document["page"]).read_text(encoding="utf-8")


def test_report_says_that_a_scan_is_unfinished(cli):
    scans.save(scans.AWKWARD["waiting"](), Path("scan"))
    code, out, _ = cli("report", "scan")
    assert code == 0
    assert out.startswith("This scan is unfinished")
    assert out.endswith(f"{Path('scan/report.html')}\n")


def test_bad_folders_exit_with_2(cli):
    code, _, err = cli("report", "missing")
    assert (code, "missing" in err) == (2, True)
    scans.save(scans.AWKWARD["waiting"](), Path("scan"))
    code, _, err = cli("report", "scan", "--out", "scan/settings.json")
    assert (code, "cannot write" in err) == (2, True)
