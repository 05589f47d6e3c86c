"""`make gpu-report` records every result, whatever hangs or fails."""

import importlib
import json
import time
from textwrap import dedent
from types import SimpleNamespace

import pytest
from launching import ROOT

TESTS = """
import time, pytest
pytestmark = pytest.mark.cuda
def test_good(): pass
def test_bad(): raise ValueError("the sum is wrong")
def test_stuck(): time.sleep(600)
def test_late(): pass
"""


@pytest.fixture
def report(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setenv("OUT", str(tmp_path / "out"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    return importlib.import_module("gpu_report")


def results(tmp_path):
    lines = map(json.loads, (tmp_path / "out" / "results.jsonl").read_text().splitlines())
    return {line["name"].rpartition("::")[2]: line for line in lines}


@pytest.mark.slow
def test_a_small_report(report, tmp_path, monkeypatch):
    (tmp_path / "test_some.py").write_text(TESTS.replace("time.sleep(600)", "pass"))
    (tmp_path / "test_extra.py").write_text("import an_absent_extra  # pytest.mark.cuda")
    monkeypatch.setattr(report, "TESTS", tmp_path)
    monkeypatch.setattr(report, "DOCTOR", [*report.DOCTOR, "--help"])  # It has tests of its own.
    assert report.main(["--rows", "r3gan@32", "--columns", "eager", "triton", "replayed", "pools"]) == 1
    found, text = results(tmp_path), (tmp_path / "out" / "report.md").read_text()
    assert [found[name]["outcome"] for name in ("machine", "doctor", "test_good", "test_late")] == ["passed"] * 4
    assert found["r3gan@32 triton"]["outcome"] == "failed"
    for column, blur in {"eager": "convolution", "replayed": "convolution", "pools": "pools"}.items():
        assert found[f"r3gan@32 {column}"]["images_per_second"] > 0
        assert found[f"r3gan@32 {column}"]["blur"] == blur
    for part in ("--compile", "test_bad` failed", "the sum is wrong", "an_absent_extra", "1,000; the best is"):
        assert part in text


def test_a_test_that_hangs_costs_no_earlier_result(report, tmp_path, monkeypatch):
    (tmp_path / "test_some.py").write_text(TESTS)
    monkeypatch.setattr(report, "TESTS", tmp_path)
    record = report.Report(tmp_path / "out", [])

    def now():
        """Time runs out once the test is stuck, however slow the machine."""
        return 1e6 * any("stuck" in name and each["outcome"] == "cut short" for name, each in tests.items())

    tests = record.results["tests"]
    monkeypatch.setattr("gpu_processes.time", SimpleNamespace(monotonic=now, sleep=time.sleep))
    report.run([*report.pytest_jobs(record, 1), record.step("next", ["-c", ""])], 1, 100)
    found = results(tmp_path)
    outcomes = [found[f"test_{name}"]["outcome"] for name in ("good", "bad", "stuck", "late")]
    assert outcomes == ["passed", "failed", "cut short", "not reached"]
    assert "the sum is wrong" in found["test_bad"]["message"]
    assert (found["pytest-1"]["message"], found["next"]["message"]) == ("out of time", "not reached")


def test_a_missing_pytest_is_a_result(report, tmp_path):
    record = report.Report(tmp_path / "out", [])
    (job,) = report.pytest_jobs(record, 1)
    job.arguments = ["-S", *job.arguments]  # No installed package is found.
    report.run([job], 1, 100)
    assert "No module named pytest" in results(tmp_path)["pytest-1"]["message"]


def test_the_others_are_paused_while_one_is_timed(report, tmp_path):
    script = """
        import json, os, psutil
        print(json.dumps({"ready": True}))
        input()
        others = [each for each in psutil.Process().parent().children() if each.cmdline()[-1:] == ["bystander"]]
        print(json.dumps({"states": [each.status() for each in others]}))
        open(os.environ["OUT"] + "/done", "w")
    """
    waiting = "import os, time\nwhile not os.path.exists(os.environ['OUT'] + '/done'): time.sleep(0.01)"
    record, seen = report.Report(tmp_path / "out", []), {}
    jobs = [record.step("a", ["-c", waiting, "bystander"]), record.step("b", ["-c", dedent(script)], seen.update)]
    report.run(jobs, 2, 100)
    assert seen == {"states": ["stopped"]}
    assert results(tmp_path)["a"]["outcome"] == "passed"
