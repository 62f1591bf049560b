"""Runs a design, keeping its folder up to date."""

from collections.abc import Callable

from cbs_jax.study.design import Design
from cbs_jax.study.folder import Folder
from cbs_jax.study.identity import describe_scan, merge
from cbs_jax.study.progress import Progress
from cbs_jax.study.result import ScanResult
from cbs_jax.study.runner import Runner


def run_scan(
    design: Design, folder: Folder | None, report: Callable[[Progress], None]
) -> ScanResult:
    runner = Runner(design, report)
    settings = describe_scan(design)
    settings["plan"] = {"layout": runner.plan.layout, "summary": str(runner.plan)}
    if folder is None:
        return ScanResult(runner.run(lambda run: None), settings)
    folder.read_settings()
    with folder.locked():
        if old := folder.read_settings():
            settings = merge(old, settings, folder.path)
        folder.write_settings(settings)
        runner.run(folder.write_run)
        runs = folder.read_runs(settings)
        folder.write_table(runs)
        return ScanResult(runs, settings, folder.path)
