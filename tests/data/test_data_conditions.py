"""`data.condition`: from a table, as people save one, to a vector for each sample."""

import io
import json
import random
import zipfile

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from PIL import Image

from gan_ddp import load_config, load_dataset
from gan_ddp.cli.main import main
from gan_ddp.data import open_data
from gan_ddp.data.cells.columns import Cells, read_condition
from gan_ddp.data.loading import data_config
from gan_ddp.distributed.group import Group
from gan_ddp.errors import UserError

AGES, TAGS = [31.5, 7.0, 64.25, 18.0], [["red", "big"], ["big", "red"], [], ["small"]]
POSES = [[0.5, -1.0], [0.25, 2.0], [0.0, 3.0], [1.5, 4.0]]
NAMES = ("age", "tags=big", "tags=red", "tags=small", "pose[0]", "pose[1]")
VECTORS = [[31.5, 1, 1, 0, 0.5, -1], [7, 1, 1, 0, 0.25, 2], [64.25, 0, 0, 0, 0, 3], [18, 0, 0, 1, 1.5, 4]]
ALL = ["age", "tags", "pose"]


def pixels(number):
    return np.full((8, 8, 3), 10 * number, np.uint8)


def png(number):
    Image.fromarray(pixels(number)).save(content := io.BytesIO(), "png")
    return content.getvalue()


def folder(path, table, name="metadata.csv", count=4):
    path.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        (path / f"{number}.png").write_bytes(png(number))
    (path / name).write_bytes(table if isinstance(table, bytes) else table.encode())
    return path


def records():
    return [{"age": age, "tags": tags, "pose": pose} for age, tags, pose in zip(AGES, TAGS, POSES, strict=True)]


def as_csv(path):
    rows = [f'{at}.png,{each["age"]},{";".join(each["tags"])},"{each["pose"]}"' for at, each in enumerate(records())]
    return folder(path, "\n".join(["file_name,age,tags,pose", *reversed(rows)]))


def as_german_excel(path):
    rows = ['0.png;31,5;"Red; big";0,5|-1', "1.png;7;big, red;0,25|2", "2.png;64,25;;0|3", "3.png; 18 ;small;1,5|4"]
    return folder(path, "\r\n".join(["File Name;Age;Tags;Pose", *rows, ";;;"]).encode("utf-16"))


def as_jsonl(path):
    lines = (json.dumps({"file_name": f"{at}.png", **each}) for at, each in enumerate(records()))
    return folder(path, "\n".join(lines), "metadata.jsonl")


def as_parquet_table(path):
    rows = [{"file_name": f"{at}.png", **each} for at, each in enumerate(records())]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), content := io.BytesIO())
    return folder(path, content.getvalue(), "metadata.parquet")


def as_parquet(path):
    rows = [{"image": png(at), **each} for at, each in enumerate(records())]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := path.with_suffix(".parquet"))
    return file


def as_zip(path):
    with zipfile.ZipFile(file := path.with_suffix(".zip"), "w") as archive:
        for each in as_csv(path).iterdir():
            archive.write(each, f"photos/{each.name}")
    return file


def as_npz(path):
    arrays = {"age": AGES, "tags": [*map(";".join, TAGS)], "pose": POSES}
    np.savez(file := path.with_suffix(".npz"), images=[*map(pixels, range(4))], **arrays)
    return file


def as_prepared(path):
    out = path.with_name("prepared")
    words = ["prepare", as_csv(path), "--resolution", 8, "--condition", "pose,age,tags", "--out", out]
    assert main([*map(str, words)]) == 0
    return out


@pytest.mark.parametrize(
    "save", [as_csv, as_german_excel, as_jsonl, as_parquet_table, as_parquet, as_zip, as_npz, as_prepared]
)
def test_every_source_gives_each_image_its_own_vector(tmp_path, save):
    data = load_dataset(save(tmp_path / "photos"), 8, condition=ALL)
    assert data.condition.names == NAMES
    assert data.class_names == []
    assert [(image.max().item(), label.tolist()) for image, label in data] == [
        (10 * at, vector) for at, vector in enumerate(VECTORS)
    ]


@pytest.mark.parametrize(
    ("items", "condition", "vectors"),
    [
        ([{"image": pixels(at), **each} for at, each in enumerate(records())], ALL, VECTORS),
        ([(pixels(at), each) for at, each in enumerate(records())], ALL, VECTORS),
        ([(pixels(0), torch.tensor(pose)) for pose in POSES], ["yaw", "pitch"], POSES),
        ([(pixels(0), np.array(pose)) for pose in POSES], ["pose"], POSES),
        ([(pixels(0), age) for age in AGES], ["age"], [[age] for age in AGES]),
    ],
)
def test_a_users_items(items, condition, vectors):
    data = open_data(data_config(resolution=8, condition=condition), Group(), items)
    assert data.fetch(range(4))[1].tolist() == vectors
    assert data.fetch([])[1].shape == (0, len(vectors[0]))


class Simulation:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.full((1, 4, 4), level := random.uniform(-1, 1)), level


def test_an_item_that_is_drawn_anew_keeps_the_label_that_it_was_drawn_with():
    data = open_data(data_config(resolution=4, condition="level"), Group(), Simulation())
    samples = data.samples([0, 0, 0], seeds=[1, 2, 3])
    assert len(samples["label"].unique()) == 3
    assert torch.equal(samples["target"][:, 0, 0, 0], samples["label"][:, 0])


def test_nvidias_vectors_and_classes_beside_measurements(tmp_path):
    labels = json.dumps({"labels": [[f"{at}.png", pose] for at, pose in enumerate(POSES)]})
    data = load_dataset(folder(tmp_path / "nvidia", labels, "dataset.json"), 8, condition="label")
    assert data.fetch(range(4))[1].tolist() == POSES

    for kind in ("cat", "dog"):
        folder(tmp_path / "pets" / kind, "file_name,age\n0.png,2\n1.png,3", count=2)
    data = load_dataset(tmp_path / "pets", 8, condition="label,age")
    assert data.condition.names == ("label=cat", "label=dog", "age")
    assert data.fetch(range(4))[1].tolist() == [[1, 0, 2], [1, 0, 3], [0, 1, 2], [0, 1, 3]]


def read(cells):
    (column,), values = read_condition(["x"], {"x": lambda: Cells(cells, lambda row: f"line {row + 2}")})
    return column.entries, values.tolist()


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1.250", "950", "-.5", "1e3", "+2", "\u22123", "\uff14"], [1.25, 950, -0.5, 1000, 2, -3, 4]),
        (["1,250", "0,5", "1.200,5", "1 200", "1,5E+02", "2.000"], [1.25, 0.5, 1200.5, 1200, 150, 2000]),
        (["1,250", "0.5", "1,200.5", "1'200"], [1250, 0.5, 1200.5, 1200]),
        (["1.5", "2,5", "3"], [1.5, 2.5, 3]),
        (["TRUE", "false", "Yes", "no", True, 0], [1, 0, 1, 0, 1, 0]),
        (["12%", "50 %", "3"], [12, 50, 3]),
        (["$1,200.50", "$3"], [1200.5, 3]),
        (["(720.5)", "3", "(4,)", "(-2)"], [-720.5, 3, 4, -2]),
        (["-4 °C", "20.5°C"], [-4, 20.5]),
    ],
)
def test_numbers_as_people_write_them(cells, values):
    assert read(cells) == (["x"], [[value] for value in values])


@pytest.mark.parametrize(
    ("cells", "entries", "values"),
    [
        (["[0.5 1. ]", "(2, 3)", "4;5", "6 7", "8, 9"], ["x[0]", "x[1]"], [[0.5, 1], [2, 3], [4, 5], [6, 7], [8, 9]]),
        (["0.5,1.5", "2.5,3"], ["x[0]", "x[1]"], [[0.5, 1.5], [2.5, 3]]),
        (["['a b', 'c']", '["c"]', "[]", "['c' 'a b']"], ["x=a b", "x=c"], [[1, 1], [0, 1], [0, 0], [1, 1]]),
        (["1 3", "3", "2 3 1"], ["x=1", "x=2", "x=3"], [[1, 0, 1], [0, 0, 1], [1, 1, 1]]),
        (["M", "f", "F", "F"], ["x=F", "x=M"], [[0, 1], [1, 0], [1, 0], [1, 0]]),
        (["x", "", "x"], ["x=x"], [[1], [0], [1]]),
        (["20-29", "30-39"], ["x=20-29", "x=30-39"], [[1, 0], [0, 1]]),
    ],
)
def test_lists_and_tags_as_people_write_them(cells, entries, values):
    assert read(cells) == (entries, values)


def test_random_numbers_in_any_one_style_come_back():
    draws = random.Random(0)
    for _ in range(200):
        places, grouping, marks = draws.choice([1, 2, 4]), draws.choice(["", ","]), draws.choice([",.", ".,", " ,"])
        values = [round(draws.gauss(0, 10 ** draws.randint(0, 6)), places) for _ in range(5)]
        cells = [f"{value:{grouping}.{places}f}".translate(str.maketrans(",.", marks)) for value in values]
        assert read(cells)[1] == np.float32(values)[:, None].tolist(), cells


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        *((["1", bad, "3"], "line 3: 'x' has no value") for bad in ("", " ", "N/A", "NaN", "?", None, float("nan"))),
        *((["1", bad, "3"], "line 3: 'x' is infinite") for bad in ("inf", "1e99", 10**400)),
        *(
            (["1", bad, "3"], "line 3: 'x' is '.*', which is no number")
            for bad in ("old", "3O5x y", "<5", "NA", "1..2")
        ),
        (["1", "3;4", "3", "4"], r"line 3: 'x' has 2 value\(s\), and not 1"),
        (["1 kg", "3 g", "2 kg"], "line 3: 'x' is '3 g', and the column's unit is kg"),
        (["1", "3O", "2"], "line 3: 'x' is '3O', and the column's unit is not written"),
        (["950", "1,200"], "line 3: 'x' is '1,200', which may have decimals or thousands"),
        ([[0.5, 1.5], [2.5], [1.0, 2.0]], r"line 3: 'x' has 1 value\(s\), and not 2"),
        ([[0.5, 1.5], [2.5, None]], "line 3: 'x' has no value"),
        (["M", "", "F"], "line 3: 'x' is blank"),
        (["M", "n/a", "F"], "line 3: 'x' has no value"),
        (["", ""], "line 2: 'x' has no value"),
        ([f"2024-01-{day}" for day in range(1, 30)], "neither numbers nor tags that recur"),
    ],
)
def test_a_missing_or_unreadable_value_is_named_with_its_line(cells, message):
    with pytest.raises(UserError, match=message):
        read(cells)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("file_name,age\n0.png,1\n\n1.png,\n2.png,3\n3.png,4", "metadata.csv, line 4: 'age' has no value"),
        ("file_name,ages\n0.png,1", "no such column. Did you mean 'ages'"),
        ("file_name,age,Age\n0.png,1,2", "two 'age' columns"),
        ("file_name,age\n0.png,1\n0.png,2", r"'0.png' is both '1' \(metadata.csv, line 2\) and '2'"),
    ],
)
def test_a_table_that_cannot_serve_is_refused(tmp_path, table, message):
    with pytest.raises(UserError, match=message):
        load_dataset(folder(tmp_path / "photos", table), 8, condition="age")


def test_an_image_without_a_row_is_skipped_and_a_new_value_is_new_data(tmp_path):
    table = "file_name,age,label\n0.png,1,\n1.png,2,cat\n3.png,4,dog"
    data = load_dataset(folder(tmp_path / "photos", table), 8, condition="age")
    assert [(image.max().item(), label.item()) for image, label in data] == [(0, 1), (10, 2), (30, 4)]
    assert [each.partition(":")[0] for each in data.skipped] == ["2.png"]
    files = data.files()
    changed = load_dataset(folder(tmp_path / "photos", table.replace("4", "4.5")), 8, condition="age")
    assert changed.fingerprint != data.fingerprint
    assert [name for name, each in changed.files().items() if each != files[name]] == ["3.png"]


def test_a_held_out_split_has_the_training_splits_tags(tmp_path):
    folder(tmp_path / "set/train", "file_name,tags\n0.png,a\n1.png,b;c", count=2)
    folder(tmp_path / "set/val", "file_name,tags\n0.png,c\n1.png,c\n2.png,c;z\n3.png,b")
    config = data_config(source=tmp_path / "set", resolution=8, condition="tags")
    assert open_data(config, Group(), pairs=True).held_out.fetch(range(2))[1].tolist() == [[0, 0, 1], [0, 1, 0]]


def test_each_column_has_an_equal_share_of_a_variance_of_one(tmp_path):
    draws = np.random.default_rng(0)
    arrays = {"pressure": draws.normal(1e5, 300, 200), "code": draws.normal(size=(200, 50)) * np.arange(50)}
    arrays["tags"] = ["rare;a", *draws.choice(["a", "b"], 199)]
    np.savez(tmp_path / "set.npz", images=np.zeros((200, 8, 8), np.uint8), **arrays)
    data = load_dataset(tmp_path / "set.npz", 8, condition=[*arrays])
    scaled = (data.fetch(range(200))[1] - torch.tensor(data.condition.mean)) / torch.tensor(data.condition.scale)
    assert scaled.mean(0).abs().max() < 1e-3
    assert [part.square().sum(1).mean() for part in scaled.split([1, 50, 3], 1)] == pytest.approx([1 / 3] * 3, 1e-3)
    assert scaled[:, -1].max() < 1


def test_the_same_tags_in_another_order_are_one_class(tmp_path):
    photos = folder(tmp_path / "photos", "file_name,label\n0.png,red;big\n1.png,big;red\n2.png,red\n3.png,big; red")
    assert load_dataset(photos, 8).fetch(range(4))[1].tolist() == [0, 0, 1, 0]


def test_a_recipe_mirrors_nothing_that_is_measured_unless_the_user_asks():
    assert load_config("few_photos").data.flip
    assert not load_config("few_photos", ["data.condition=[yaw]"]).data.flip
    assert load_config("few_photos", ["data.condition=age", "data.flip=true"]).data.flip


def test_an_array_of_fractions_is_no_classes_and_the_way_to_use_it_is_said(tmp_path, capsys):
    np.savez(tmp_path / "set.npz", images=np.zeros((2, 8, 8), np.uint8), labels=[0.5, 1.25])
    assert load_dataset(tmp_path / "set.npz", 8).class_names == []
    assert "data.condition=labels" in capsys.readouterr().err
