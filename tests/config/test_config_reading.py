"""Values as people type them, in a file and on the command line, and the limits on a file."""

import io
import re
import sys

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gan_ddp import UserError, load_config
from gan_ddp.cli.main import main
from gan_ddp.config.registry import check_arguments
from gan_ddp.config.schema import Config, PositiveCount
from gan_ddp.config.stored import flatten, to_yaml


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("reading") / "mine.yaml"

    def load(content, *overrides):
        path.write_text(content, encoding="utf-8")
        return load_config(path, overrides)

    return load


def every_spelling(key, typed):
    """One setting as a nested key, a dotted one, an override, and an override of its section."""
    *sections, name = key.split(".")
    nested = "".join(f"{'  ' * level}{section}:\n" for level, section in enumerate(sections))
    yield (f"{nested}{'  ' * len(sections)}{name}: {typed}",)
    yield (f"{key}: {typed}",)
    yield "", f"{key}={typed}"
    if "{" not in typed:
        yield "", f"{'.'.join(sections)}={{{name}: {typed}}}"


NAMES = ["0123", "2024_01_05", "1_000", "1.10", "1e5", "0x1F", "12:30", "no", "2024-01-05", "a${x}b", "a\xa0b", "a${"]


@pytest.mark.parametrize(
    ("key", "typed", "expected"),
    [
        *((key, name, name) for key in ("data.source", "run.dir") for name in NAMES),
        *(("data.args.subject", name, name) for name in ("0123", "2024_01_05", "12:30", "2024-01-05")),
        *(("train.steps", typed, 100_000) for typed in ("1e5", "1.0E+5", "'100000'", '"1e5"', "100_000", "0100000")),
        *(("optim.generator.lr", typed, 2e-4) for typed in ("2e-4", "'2e-4'", ".0002", '"0.0002"')),
        ("data.channels", "'3'", 3),
        ("data.resolution", "'64'", 64),
        ("loss.regularizers.r1.every", "1e1", 10),
        ("run.seed", "'12345678901234567891'", 12345678901234567891),
        ("data.cache_dir", "${run.dir}/inputs", "runs/mine/inputs"),
        ("run.dir", r"runs/\${model.name}", "runs/${model.name}"),
    ],
)
def test_a_value_means_what_was_typed(load, key, typed, expected):
    for spelling in every_spelling(key, typed):
        value = flatten(load(*spelling).model_dump())[key]
        assert (value, type(value)) == (expected, type(expected)), spelling


def test_a_components_arguments_take_numbers_as_typed(load):
    def part(width: PositiveCount, at: list[PositiveCount], subject: str, rate: float): ...

    args = load("model.args: {width: '010', at: [5e4, '7'], subject: 007, rate: '1e-3'}").model.args
    assert check_arguments(part, args, "model.args") == {"width": 10, "at": [50_000, 7], "subject": "007", "rate": 1e-3}


def test_dotted_keys_join_their_sections_except_inside_arguments(load):
    config = load("train.steps: 5\ntrain: {d_steps: 2}\nloss: {regularizers.r1.gamma: 3}\nmodel.args: {a.b: 1}")
    assert (config.train.steps, config.train.d_steps, config.model.args) == (5, 2, {"a.b": 1})
    assert config.loss.regularizers["r1"].arguments == {"gamma": 3}


def test_aliases_and_merge_keys_work(load):
    optim = load("optim:\n  generator: &g {lr: 0.1, eps: 0.5}\n  discriminator: {<<: *g, lr: 0.2}").optim
    assert (optim.generator.lr, optim.discriminator.lr, optim.discriminator.arguments) == (0.1, 0.2, {"eps": 0.5})


def bomb(first, later):
    lines = [f"    a{level}: &a{level} {later.replace('#', str(level - 1))}" for level in range(1, 10)]
    return "\n".join(["model:", "  args:", f"    a0: &a0 {first}", *lines])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("train.steps: 5\ntrain: {steps: 6}", "line 2: found duplicate key train"),
        ("train.steps: 10.000", "'train.steps' is 10.000, which could mean 10 or 10000"),
        ("train.steps: 1e-1", "valid integer"),
        ("train.steps: 1e999", "valid integer"),
        ("data.resolution: 1,024", "'data.resolution' is '1,024'"),
        ("train:\n\tsteps: 5", "Indent with spaces"),
        ("train.steps: 10,000", "'train.steps' is '10,000'"),
        ("train.steps: " + "9" * 5000, "cannot be read as int"),
        ("train.steps: !!python/name:os.system", "plain values"),
        ("run.dir: ${HOME}/runs", "${oc.env:NAME}"),
        ("run.dir: ${modle.name}", "Cannot resolve 'run.dir'"),
        *(("model.args.a: " + "[" * depth + "]" * depth, "more than 32 deep") for depth in (33, 150, 100_000)),
        ("a." * 150 + "a: 1", "more than 32 deep"),
        ("model.args.a: &a [*a]", "more than 32 deep"),
        ("model.args.a: '" + "${oc.env:X," * 1000 + "}" * 1000 + "'", "Cannot resolve"),
        (bomb("[1]", f"[{'*a#,' * 9}]"), "more than 20,000 values"),
        (bomb("{b: 1}", f"{{<<: [{'*a#,' * 9}]}}"), "more than 20,000 values"),
        (bomb("x", "${model.args.a#}" * 9), "more than 20,000 values"),
        (bomb("x", "${.a#}" * 9), "more than 20,000 values"),
        ("run.dir: ${run.dir}", "in a circle"),
        ("#" * 2**20 + "\n", "over 1 MB"),
    ],
    ids=lambda text: text[:30],
)
@pytest.mark.slow
def test_what_is_unclear_or_past_a_limit_is_refused_with_its_cause(load, content, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load(content)


@pytest.mark.parametrize(
    "override", ["model.args.a=" + "[" * 150 + "]" * 150, "a." * 2000 + "a=1"], ids=["value", "key"]
)
def test_overrides_have_the_same_limits(override):
    with pytest.raises(UserError, match="more than 32 deep"):
        load_config(None, [override])


def test_a_printed_configuration_is_utf8_in_any_locale(load, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "ascii", write_through=True))
    assert main(["train", "data.source=été", "--print-config"]) == 0
    assert load(printed.getvalue().decode()).data.source == "été"


PIECES = [*"\\${}'\"#:~ .e_-019xé\xa0\n\t\x85\u2028\ufeff", "${x}", "${run.seed}", "null", "no"]


@settings(derandomize=True, max_examples=60, database=None, deadline=None)
@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=6).map("".join))
@example("1e5")
@example(",\xa0")
@pytest.mark.slow
def test_any_text_survives_the_saved_configuration(load, text):
    config = Config(run={"dir": text}, data={"source": text, "args": {"names": [text, "${x}"], text: 1}})
    assert load(to_yaml(config)) == config
    assert isinstance(yaml.safe_load(to_yaml(config))["run"]["dir"], str)


@settings(derandomize=True, max_examples=60, database=None, deadline=None)
@given(
    st.lists(st.sampled_from([*PIECES, *"[],&*!|<", "<<", "\n  ", ": ", "run", "train.steps", "from_size"])).map(
        "".join
    )
)
def test_any_text_is_a_configuration_or_a_message(load, text):
    for spelling in [(text,), ("", f"model.args.a={text}"), ("", f"run.dir={text}")]:
        try:
            assert isinstance(load(*spelling), Config)
        except UserError as error:
            assert len(str(error)) < 2000
