import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gan_ddp import UserError, load_config
from gan_ddp.cli.arguments import parse_arguments
from gan_ddp.config.loading import list_recipes
from gan_ddp.config.stored import hide_password, to_yaml

CLEAN = "data:\n  source: ~/my photos/été\noptim:\n  generator:\n    lr: 0.0002\ntrain:\n  steps: 5\n"


def load(tmp_path, content, *overrides):
    path = tmp_path / "mine.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_config(path, overrides)


def test_overrides_beat_the_file_which_beats_the_defaults(tmp_path):
    config = load(tmp_path, CLEAN, "train.steps=7")
    assert (config.train.steps, config.data.source, config.train.d_steps) == (7, "~/my photos/été", 1)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        ("\ufeff" + CLEAN.replace("\n", "\t\r\n")).encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\t\n\n"),
        CLEAN.replace("  ", "\N{NO-BREAK SPACE}" * 2),
        CLEAN.replace("0.0002", "2e-4"),
        CLEAN + "eval:\n",
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, content):
    assert load(tmp_path, content) == load(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "train:\n  steps: 6\n", "duplicate key train"),
        (CLEAN.replace("  steps", "\tsteps"), "line 7"),
        (CLEAN.replace("0.0002", "0,0002"), "'optim.generator.lr' is '0,0002'"),
        (CLEAN.encode("cp1252"), "not UTF-8"),
        ("- a list", "must hold sections"),
        ("Train:\n  steps: 5", "Did you mean 'train.steps'?"),
    ],
)
def test_an_ambiguous_file_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load(tmp_path, content)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stpes=5", "Unknown key 'train.stpes'. Did you mean 'train.steps'?"),
        ("batch_size=5", "train.batch_size"),
        ("steps=5", "Did you mean 'train.steps'?"),
        ("trian.steps=5", "Did you mean 'train.steps'?"),
        ("train.steps=0", "'train.steps' is 0: Input should be greater than 0"),
        ("train.steps=2.5", "valid integer"),
        ("train.steps=true", "valid integer"),
        ("optim.generator.lr=.nan", "finite"),
        ("train.precision=half", "'auto', 'fp32'"),
        ("model=sngan", "Did you mean 'model.name'?"),
        ("train.steps", "Write key=value"),
        ("optim.generator.betas=[0.5,", "not valid YAML"),
        ("run.seed=${nowhere}", "Cannot resolve 'run.seed'"),
    ],
)
def test_a_bad_override_gets_a_message(override, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_config(None, [override])


def test_an_unknown_recipe_gets_a_suggestion():
    with pytest.raises(UserError, match="Did you mean 'sngan'"):
        load_config("sn_gan")


def test_renaming_a_component_drops_the_old_arguments_in_any_order():
    overrides = ["optim.generator.momentum=0.9", "optim.generator.name=sgd", "model.name=sngan", "loss.name=hinge"]
    config = load_config("stylegan2_ada", [*overrides, "loss.regularizers.path_length=null"])
    assert (config.optim.generator.arguments, config.optim.generator.lr) == ({"momentum": 0.9}, 2.5e-3)
    assert config.model.args == {}
    assert list(config.loss.regularizers) == ["r1"]
    assert load_config("dcgan", ["model.name=dcgan"]).model.args["width"] == 64


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("model.args.a.c=2", {"a": {"b": 1, "c": 2}, "sizes": [1, 2]}),
        ("model.args={a: {c.d: 2, 3: 4}}", {"a": {"b": 1, "c.d": 2, 3: 4}, "sizes": [1, 2]}),
        ("model.args={}", {}),
        ("model={args: {a: {}}}", {"a": {}, "sizes": [1, 2]}),
        ("model.args={a: [5], sizes: {b: 6}}", {"a": [5], "sizes": {"b": 6}}),
        ("model.args={a: 5, sizes: [3]}", {"a": 5, "sizes": [3]}),
        ("model.args.a=null", {"a": None, "sizes": [1, 2]}),
    ],
)
def test_sections_merge_and_all_else_replaces(tmp_path, override, expected):
    assert load(tmp_path, "model: {args: {a: {b: 1}, sizes: [1, 2]}}", override).model.args == expected


def test_an_override_below_an_interpolation_leaves_its_source_alone(tmp_path):
    content = "optim:\n  generator: {lr: 0.1}\n  discriminator: ${optim.generator}\n"
    optim = load(tmp_path, content, "optim.discriminator.lr=0.2").optim
    assert (optim.generator.lr, optim.discriminator.lr) == (0.1, 0.2)


def test_arg_options_read_like_overrides():
    pairs = ["crop.top=1", "crop.left=2e-1", "split=test"]
    assert parse_arguments(pairs) == load_config(None, [f"data.args.{pair}" for pair in pairs]).data.args


def test_paths_are_taken_as_typed_and_name_the_default_folder():
    assert load_config(None, ["run.dir=007"]).run.dir == "007"
    assert load_config("sngan", ["train.steps=1000"]).run.dir == "runs/sngan"
    config = load_config("sngan", ["data.source=a/my photos #2/"])
    assert (config.data.source, config.run.dir) == ("a/my photos #2/", "runs/sngan-my-photos-2")


@pytest.mark.parametrize("recipe", list_recipes())
def test_a_written_configuration_reads_back_the_same(tmp_path, recipe):
    assert load(tmp_path, to_yaml(load_config(recipe))) == load_config(recipe)


@settings(derandomize=True, max_examples=100, database=None)
@given(st.text("abc@:/%#?", max_size=8), st.sampled_from(["", "user"]))
def test_no_password_survives_hiding(noise, user):
    assert hide_password(f"redis://{user}:X{noise}X@host:1/0") == f"redis://{user}{'@' * bool(user)}host:1/0"
