import csv
import html
import io
import re
import subprocess
import sys

import matplotlib
import pytest
from PIL import Image

from cbs_jax import report
from cbs_jax.analysis import fit
from cbs_jax.report import figures, labels, sheet
from cbs_jax.report.table import ReportTable
from tests.report import scans


def text_of(page):
    body = page.read_text(encoding="utf-8").partition("<body>")[2]
    return html.unescape(re.sub(r"<[^>]*>", " ", body))


def test_the_public_names_are_pinned():
    plots = "bound", "final_loss", "law", "loss", "sfo", "statistic", "steps", "targets"
    plots += "theory", "time", "tradeoff"
    assert report.__all__ == [*(f"plot_{name}" for name in plots), "write_report"]


def test_the_quick_page_leads_with_the_answer_and_needs_no_other_file(tmp_path):
    scan = scans.make_scan()
    with matplotlib.rc_context({"text.usetex": True, "figure.facecolor": "black"}):
        page = report.write_report(scan, tmp_path, complete=False)
        assert matplotlib.rcParams["text.usetex"]
    assert sorted(file.name for file in tmp_path.iterdir()) == ["report.html", "scaling.png"]
    with Image.open(tmp_path / "scaling.png") as image:
        assert image.width > 1.5 * image.height
        assert image.getpixel((0, 0)) == (255, 255, 255)
    source = page.read_text(encoding="utf-8")
    answer = html.escape(scan.fit().groups[0].recommendation)
    assert source.index(answer) < source.index("steps saved") < source.index("<img")
    assert {link[:15] for link in re.findall(r'(?:src|href)="(.*?)"', source)} == {
        "data:image/png;"
    }
    assert not re.search(r"<script|<link|url\(|@import", source)
    assert "unfinished" not in source


def test_writing_loads_neither_jax_nor_pyplot(tmp_path):
    code = (
        "import sys, cbs_jax; from cbs_jax.report import write_report;"
        "write_report(cbs_jax.load(sys.argv[1]), sys.argv[1], complete=False);"
        "assert not {'jax', 'matplotlib.pyplot'} & set(sys.modules)"
    )
    folder = scans.save(scans.make_scan([scans.make_run()]), tmp_path)
    subprocess.run([sys.executable, "-c", code, folder], check=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("case", "words", "absent"),
    [
        ("diverged", "No recommendation", {"tradeoff", "time", "theory", "bound"}),
        ("exhausted", "0 of 12 runs reached", {"tradeoff", "time"}),
        ("waiting", "unfinished: 12 of 12 runs", {"loss-steps", "theory"}),
        ("mixed", "unfinished: 2 of 12 runs", set()),
        ("one run", "only b = 16 reached", set()),
        ("bare", "statistics switched off", {"time", "theory", "bound"}),
        ("accuracy", "training accuracy of 0.95", set()),
        ("negative", "training loss of -0.9", set()),
        ("rates", "with learning rate 0.03", set()),
    ],
)
def test_awkward_scans_get_a_report(tmp_path, ax, case, words, absent):
    scan = scans.AWKWARD[case]()
    assert words in text_of(report.write_report(scan, tmp_path, complete=False))
    sheets = list(figures.further_sheets(scan))
    assert not absent & {each.name for each in sheets}
    # Rendering them all is slow, and placing the ticks is what could fail.
    for each in sheets:
        ax.clear()
        each.panels[-1](ax)
        assert ax.get_xticklabels() or ax.texts
        assert ax.get_yticklabels() or ax.texts


def test_a_scan_too_large_to_fit_still_gets_its_tables(tmp_path, monkeypatch):
    monkeypatch.setattr(fit, "MAX_GROUPS", 0)
    text = text_of(report.write_report(scans.make_scan(), tmp_path, complete=False))
    assert "There is no fit" in text
    assert "96.75" in text


@pytest.mark.filterwarnings("error")
def test_labels_stay_text_on_the_page(tmp_path):
    page = report.write_report(scans.AWKWARD["labels"](), tmp_path, complete=False)
    assert "<b>" not in page.read_text(encoding="utf-8")
    assert all(label in text_of(page) for label in scans.LABELS)


def test_labels_are_drawn_in_a_font_that_has_them_or_the_font_is_named(tmp_path, monkeypatch):
    scan = scans.make_scan(scans.make_runs("优化器 ℊ", seeds=1))
    # Of matplotlib's own fonts, only those for mathematics have the script g.
    monkeypatch.setattr(labels, "_installed", lambda: ["STIXGeneral"])
    assert labels.font_families("ℊ Ω") == ("DejaVu Sans", "STIXGeneral")
    with matplotlib.rc_context({"font.family": labels.font_families("ℊ")}):
        assert labels.literal("优ℊ") == "\\u4f18ℊ"
    text = text_of(report.write_report(scan, tmp_path, complete=False))
    assert "to draw them, install Noto Sans CJK." in text


def test_the_page_answers_for_a_looser_target(tmp_path):
    text = text_of(report.write_report(scans.make_scan(), tmp_path, complete=False, target=0.5))
    assert scans.make_scan().fit(target=0.5).groups[0].recommendation in text
    assert "To reach a training loss of 0.5" in text


def test_without_times_the_costs_still_show_steps_and_examples(tmp_path):
    scan = scans.make_scan(scans.make_runs(seconds=None, seeds=1))
    source = report.write_report(scan, tmp_path, complete=False).read_text(encoding="utf-8")
    costs = source.partition("<h2>What each size costs")[2].partition("</section>")[0]
    steps = round(scans.true_steps(8))
    assert (f"{steps:,}" in costs, f"{8 * steps:,}" in costs) == (True, True)


@pytest.mark.slow
def test_a_large_key_lies_inside_the_figure_and_clear_of_the_axes():
    drawing = sheet.draw(next(figures.main_sheets(scans.AWKWARD["labels"]())).panels)
    key = drawing.figure.legends[0].get_window_extent()
    assert 0 <= key.x0 < key.x1 <= drawing.whole.width
    assert 0 <= key.y0 < key.y1 < drawing.figure.axes[0].xaxis.label.get_window_extent().y0


def test_labels_stay_text_in_csv_and_latex():
    rows = [["=1+1", -1.5], ["$x_1$ <b>&%\\", 1234.56], ["[a]--b", 2.5e-7], ["c", float("inf")]]
    table = ReportTable("t", "Caption.", ["name", "b⋆"], rows)
    assert table.csv() == "name,b⋆\n'=1+1,-1.5\n$x_1$ <b>&%\\,1234.56\n[a]--b,2.5e-07\nc,\n"
    assert table.latex().splitlines()[3:-2] == [
        r"name & b$^\star$ \\",
        r"\midrule",
        r"=1+1 & $-1.5$ \\",
        r"\$x\_1\$ \textless{}b\textgreater{}\&\%\textbackslash{} & $1{,}235$ \\",
        r"{[}a]-{}-{}b & $2.5 \times 10^{-7}$ \\",
        r"c & -- \\",
    ]


def test_time_and_accuracy_are_given_only_where_the_target_was_reached():
    scan = scans.mixed_scan()
    tables = scan.tables()
    (time,), (accuracy,) = (
        csv.DictReader(io.StringIO(tables[name].csv())) for name in ("time", "accuracy")
    )
    seconds = [run.seconds for run in scan.runs if run.batch_size == 32]
    assert float(time["b = 32"]) == pytest.approx(sum(seconds) / 2)
    assert float(accuracy["b = 32"]) == pytest.approx(96.75)
    assert [name for name, cell in time.items() if not cell] == ["b = 8", "b = 128", "b = 256"]
