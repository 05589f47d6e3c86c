"""A pytest plugin for gpu_report.py: it runs a share of the tests, and tells of each as it starts and ends."""

import json
from typing import Any

import pytest


def tell(**message: Any) -> None:
    print("\n" + json.dumps(message), flush=True)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--share", default="0/1", metavar="INDEX/COUNT")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    index, count = map(int, config.getoption("share").split("/"))
    items[:] = items[index::count]
    for item in items:
        tell(test=item.nodeid, outcome="not reached")


def pytest_runtest_logstart(nodeid: str) -> None:
    tell(test=nodeid, outcome="cut short")  # Until a later message says otherwise.


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.when == "call" or not report.passed:
        _tell_of(report)


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if not report.passed:
        _tell_of(report)


def _tell_of(report: pytest.TestReport | pytest.CollectReport) -> None:
    reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
    tell(test=report.nodeid, outcome=report.outcome, message=reason)
