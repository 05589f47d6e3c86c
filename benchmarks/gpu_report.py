"""What this machine's GPU makes of the project, in under nine minutes: doctor, the cuda tests and the speed table.

Each result is added to results.jsonl as it comes, and report.md is written anew. Without a GPU, the nets are small.
"""

import argparse
import json
import os
import signal
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

from gpu_processes import ROOT, Job, run
from gpu_table import BLURS, COLUMNS, EAGER_FACTOR, ROWS, Row

PARTS = ["doctor", "tests", "table"]
DOCTOR = ["-m", "gan_ddp", "doctor"]
TESTS = ROOT / "tests"
# Shares of the whole time. The table has all that is left.
MACHINE_SHARE, DOCTOR_SHARE, TESTS_SHARE = 0.08, 0.16, 0.24
_GIB_A_PROCESS = 11
_PROBE = """import json, torch
gpu = torch.cuda.get_device_properties(0) if torch.cuda.is_available() else None
print(json.dumps({"torch": torch.__version__, "gpu": gpu and gpu.name, "gib": gpu and gpu.total_memory / 2**30}))"""


class Report:
    """A later result replaces an earlier one of the same part and name."""

    def __init__(self, folder: Path, rows: list[Row]) -> None:
        self.folder, self.rows, self._start = folder, rows, time.monotonic()
        self.results: dict[str, dict[str, dict[str, Any]]] = {"steps": {}, "tests": {}, "table": {}}
        (folder / "logs").mkdir(parents=True, exist_ok=True)
        for stale in (self.log("doctor"), folder / "results.jsonl"):
            stale.write_text("")

    def log(self, name: str) -> Path:
        return self.folder / "logs" / f"{name}.txt"

    def add(self, part: str, name: str, outcome: str = "passed", **found: Any) -> None:
        self.results[part][name] = result = {"outcome": outcome, **found}
        line = {"second": round(time.monotonic() - self._start), "part": part, "name": name, **result}
        with (self.folder / "results.jsonl").open("a") as file:
            print(json.dumps(line), file=file)
        (self.folder / "report.md").write_text(self.text())

    def step(self, name: str, arguments: list[str], on_message: Any = lambda _: None) -> Job:
        def on_end(trouble: str | None) -> None:
            self.add("steps", name, "failed" if trouble else "passed", message=trouble)

        return Job(arguments, self.log(name), on_message, on_end)

    def text(self) -> str:
        steps, tests, cells = self.results.values()
        lines = ["# GPU report", "", *(f"- {name}: {_summary(result)}" for name, result in steps.items())]
        lines += ["", "## Doctor", "", "```", self.log("doctor").read_text(errors="replace").strip(), "```"]
        counts = Counter(result["outcome"] for result in tests.values())
        lines += ["", "## Tests", "", ", ".join(f"{count} {outcome}" for outcome, count in counts.items()) or "None."]
        for name, result in tests.items():
            if result["outcome"] == "failed":
                lines += ["", f"`{name}` failed:", "", "```", result["message"], "```", ""]
            elif result["outcome"] != "passed" and "needs a GPU" not in result.get("message", ""):
                lines += [f"- `{name}`: {_summary(result)}"]
        lines += ["", "## Images a second", "", f"The columns {', '.join(BLURS)} are eager, with that blur.", ""]
        lines += [f"| Work | {' | '.join(COLUMNS)} | Target on an H100 |", "|---" * (len(COLUMNS) + 2) + "|"]
        for row in self.rows:
            own = {column: cells.get(f"{row.name} {column}", {}) for column in COLUMNS}
            lines.append(f"| {row.name} | {' | '.join(map(_cell, own.values()))} | {_target(row, own)} |")
        lines += ["", *(f"- {name}: {_summary(result)}" for name, result in cells.items() if result.get("message"))]
        return "\n".join(lines) + "\n"


def _summary(result: dict[str, Any]) -> str:
    return result["outcome"] + (f" ({result['message']})" if result.get("message") else "")


def _cell(result: dict[str, Any]) -> str:
    if "images_per_second" not in result:
        return result.get("outcome", "")
    notes = ", ".join(filter(None, [result["gigabytes"] and f"{result['gigabytes']:.1f} GB", result["blur"]]))
    return f"{result['images_per_second']:,.0f}" + (f" ({notes})" if notes else "")


def _target(row: Row, cells: dict[str, dict[str, Any]]) -> str:
    rates = {column: cell["images_per_second"] for column, cell in cells.items() if "images_per_second" in cell}
    if row.plain:
        reached = (
            f"; replayed is {rates['replayed'] / rates['plain']:.2f}x" if {"plain", "replayed"} <= set(rates) else ""
        )
        return f"{row.plain[1]}x plain{reached}"
    if row.target:
        return f"{row.target:,.0f}" + (f"; the best is {max(rates.values()) / row.target:.0%} of it" if rates else "")
    reached = f"; replayed is {rates['replayed'] / rates['eager']:.1f}x" if {"eager", "replayed"} <= set(rates) else ""
    return f"{EAGER_FACTOR}x eager{reached}"


def probe_machine(report: Report, seconds: float) -> dict[str, Any]:
    """In a process too, as a bad driver can hang the first call to CUDA."""
    found: dict[str, Any] = {}
    run([report.step("machine", ["-c", _PROBE], found.update)], 1, seconds)
    if found:
        kind = found["gpu"] or "no GPU, so the table's nets are small and its targets do not apply"
        report.add("steps", "machine", message=f"torch {found['torch']}, {kind}")
    return found


def pytest_jobs(report: Report, count: int) -> list[Job]:
    # Only these files are imported, so the others' extras may be missing.
    files = [str(path) for path in sorted(TESTS.rglob("test_*.py")) if "mark.cuda" in path.read_text()]
    pytest = ["-m", "pytest", "-p", "gpu_tests", "-p", "no:cacheprovider", "-m", "cuda", "-q", "--tb=short"]
    pytest += ["--continue-on-collection-errors", *files]

    def on_message(message: dict[str, Any]) -> None:
        if name := message.pop("test", None):
            report.add("tests", name, **message)

    return [report.step(f"pytest-{i + 1}", [*pytest, f"--share={i}/{count}"], on_message) for i in range(count)]


def table_jobs(report: Report, device: str, wanted: list[str], at_once: int, seconds: float) -> list[Job]:
    def job(row: Row, columns: list[str], limit: float) -> Job:
        left = list(columns)
        for column in columns:
            report.add("table", f"{row.name} {column}", "not reached")

        def on_message(message: dict[str, Any]) -> None:
            if (column := message.pop("column", None)) in left:
                left.remove(column)
                report.add("table", f"{row.name} {column}", **message)

        def on_end(trouble: str | None) -> None:
            if left and trouble != "not reached":
                outcome = "cut short" if trouble == "out of time" else "failed"
                report.add("table", f"{row.name} {left[0]}", outcome, message=trouble)

        arguments = [str(ROOT / "benchmarks" / "gpu_table.py"), device, row.name, *columns]
        return Job(arguments, report.log(f"{row.name}-{columns[0]}"), on_message, on_end, limit)

    plain, compiled = [], []
    for row in report.rows:
        if columns := [each for each in wanted if each != "compiled" and row.has(each)]:
            plain.append(job(row, columns, 0.5 * seconds))
        if "compiled" in wanted:
            compiled.append(job(row, ["compiled"], seconds))
    # Compiling takes minutes, so it starts at once in just under half of the processes.
    early = (at_once - 1) // 2
    return [*plain[: at_once - early], *compiled[:early], *plain[at_once - early :], *compiled[early:]]


def main(arguments: list[str] | None = None) -> int:
    names = [row.name for row in ROWS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rows", nargs="+", choices=names, default=names)
    parser.add_argument("--columns", nargs="+", choices=COLUMNS)
    parser.add_argument("--seconds", type=float, default=520, help="for everything (default: %(default)s)")
    parser.add_argument("--jobs", type=int, help="processes at once (default: as many as the cores and the GPU hold)")
    args = parser.parse_args(arguments)
    end = time.monotonic() + args.seconds
    folder = Path(os.environ.get("OUT") or ROOT / "gpu-report").resolve()
    report = Report(folder, [row for row in ROWS if row.name in args.rows])
    print(f"Writing {folder / 'report.md'} for up to {args.seconds:.0f} s.", flush=True)

    machine = probe_machine(report, MACHINE_SHARE * args.seconds)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    at_once = max(args.jobs or min(cores // 2, int((machine.get("gib") or 0) // _GIB_A_PROCESS)), 1)
    if "doctor" in args.parts:
        run([report.step("doctor", DOCTOR)], 1, DOCTOR_SHARE * args.seconds)
    if "tests" in args.parts:
        shares = 3 * at_once // 2  # Their nets are small.
        run(pytest_jobs(report, shares), shares, TESTS_SHARE * args.seconds)
    if "table" in args.parts:
        device = "cpu" if machine and not machine["gpu"] else "cuda"
        columns = args.columns or [each for each in COLUMNS if (each, device) != ("triton", "cpu")]
        jobs = table_jobs(report, device, columns, at_once, args.seconds)
        run(jobs, at_once, end - time.monotonic())
    print(report.text())
    return int(any(result["outcome"] == "failed" for part in report.results.values() for result in part.values()))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that the processes are killed on the way out.
    sys.exit(main())
