import pytest
from launching import Job

from gan_ddp.cli.doctor import examination, fast_paths
from gan_ddp.cli.main import main

pytestmark = pytest.mark.slow


def quickly(broken):
    examination._RECIPES = {"dcgan": ["data.resolution=16", "model.args.width=4"]}
    examination._SECONDS_TIMED = 0.05
    if broken:
        fast_paths.conv_then_pool = lambda x, weight, bias: (
            1.01 * fast_paths.F.avg_pool2d(fast_paths.F.conv2d(x, weight, padding=1), 2)
        )
    return main(["doctor", "--device", "cpu"])


def test_it_reports_on_every_rank_and_check_once():
    output = Job(quickly, False, ranks=2).expect(0)
    for part in (
        "torch 2.",
        "rank 1 ",
        "over 2 rank(s) with gloo",
        "pools",
        "alike bit for bit",
        "all 5 checks passed",
    ):
        assert output.count(part) == 1, output


def test_a_wrong_fast_path_on_one_rank_is_named_and_the_other_checks_go_on():
    output = Job(quickly, ranks=2, rank_args=[(False,), (True,)]).expect(1)
    assert "FAILED on rank 1: Mismatch: the pooling convolution" in output
    assert "images/s" in output
    assert "1 of 5 checks failed" in output
