"""Splits, shards, and labels that belong to their own images."""

import io
import json
import struct
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from picture_files import encoded, greys, named, write_files

from gan_ddp import UserError, load_dataset
from gan_ddp.data.sources import shards

PETS = {110: "cat", 120: "dog"}


def load(source, **args):
    return load_dataset(source, 4, args=args)


def archive(files, kind="tar"):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") if kind == "zip" else tarfile.open(fileobj=buffer, mode=f"w:{kind[4:]}") as file:
        for name, content in files.items():
            content = encoded(content) if isinstance(content, int) else content.encode()
            if kind == "zip":
                file.writestr(name, content)
            else:
                (member := tarfile.TarInfo(name)).size = len(content)
                file.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def parquet(names=None, **columns):
    if "image" in columns:
        columns["image"] = list(map(encoded, columns["image"]))
    features = {"huggingface": json.dumps({"info": {"features": {"label": {"names": names}}}})}
    pq.write_table(pa.table(columns, metadata=features if names else None), buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("train", "other"),
    [
        ("train/{}/a.png", "test/{}/a.png"),
        ("set/Training/{}/a.png", "set/Validation/{}/a.png"),
        ("seg_train/seg_train/{}/a.png", "seg_test/seg_test/{}/a.png"),
        ("train2017/{}/a.png", "val2017/{}/a.png"),
        ("trainset/{}/a.png", "testset/{}/a.png"),
        ("TrainImages/{}/a.png", "EvalImages/{}/a.png"),
        ("{}/train/a.png", "{}/test/a.png"),
        ("{}/train_1.png", "{}/test_1.png"),
    ],
)
def test_only_the_train_split_is_used_unless_all_are_asked_for(tmp_path, capsys, train, other):
    write_files(tmp_path, {train.format("cat"): 110, train.format("dog"): 120, other.format("dog"): 130})
    assert named(load(tmp_path)) == PETS
    assert "Only the train split is used" in capsys.readouterr().err
    assert named(load(tmp_path, split="all")) == PETS | {130: "dog"}
    assert greys(load(tmp_path, split="test" if "test" in other else "validation")) == [130]


def test_what_lies_beside_the_splits_is_left_out_by_name(tmp_path, capsys):
    files = {"train/cat/a.png": 110, "train/dog/a.png": 120, "test/a.png": 130, "unlabeled/a.png": 140, "a.png": 150}
    write_files(tmp_path, files | {"test/metadata.csv": "not a table"})
    assert named(load(tmp_path)) == PETS
    assert "outside the splits (1), test (1), unlabeled (1)" in capsys.readouterr().err
    assert greys(load(tmp_path, split="unlabeled")) == [140]
    with pytest.raises(UserError, match=r"no tset split.*Did you mean 'test'"):
        load(tmp_path, split="tset")


@pytest.mark.parametrize("classes", [["bullet_train", "test_tube"], ["bus", "train"], [*"abcdefg", "test", "train"]])
def test_classes_that_only_sound_like_splits(tmp_path, classes):
    data = load(write_files(tmp_path, {f"{name}/a.png": 100 for name in classes}))
    assert data.class_names == classes and len(data) == len(classes)


def test_held_out_splits_without_a_train_split(tmp_path, capsys):
    with pytest.raises(UserError, match=r"no train split.*all, test, val"):
        load(write_files(tmp_path / "one", {"val/a.png": 110, "test/a.png": 120}))
    assert len(load(write_files(tmp_path / "two", {"photos/a.png": 110, "test/a.png": 120}))) == 2
    assert "'test' is trained on" in capsys.readouterr().err
    assert greys(load(tmp_path / "two", split="test")) == [120]


def test_a_row_for_another_split_labels_nothing_in_this_one(tmp_path, capsys):
    table = "file_name,label\ntrain/a.png,cat\ntrain/b.png,dog\ntest/a.png,eel\n"
    write_files(tmp_path, {"train/a.png": 110, "train/b.png": 120, "test/a.png": 130, "metadata.csv": table})
    data = load(tmp_path)
    assert named(data) == PETS and data.class_names == ["cat", "dog"] and "name no image" not in capsys.readouterr().err


def test_a_column_may_name_the_splits(tmp_path):
    columns = {"label": ["cat", "eel", "dog"], "split": ["train", "Test", "train. "]}
    table = parquet(file_name=["a.png", "b.png", "c.png"], **columns)
    write_files(tmp_path / "files", {"a.png": 110, "b.png": 130, "c.png": 120, "metadata.parquet": table})
    write_files(tmp_path / "rows", {"data.parquet": parquet(image=[110, 130, 120], **columns)})
    for source in tmp_path.iterdir():
        assert named(load(source)) == PETS and named(load(source, split="test")) == {130: "eel"}


@pytest.mark.parametrize(
    "table",
    [
        {"dataset.json": json.dumps({"labels": [["00000/a.png", [0.5, 2]], ["00001/a.png", [1.5, 2]]]})},
        {"metadata.csv": "file_name,text\n00000/a.png,A cat.\n00001/a.png,A dog."},
    ],
)
def test_numbered_folders_beside_a_table_without_classes_are_not_classes(tmp_path, table):
    assert load(write_files(tmp_path / "one", {"00000/a.png": 110, "00001/a.png": 120} | table)).class_names == []
    assert named(load(write_files(tmp_path / "two", {"cat/a.png": 110, "dog/a.png": 120} | table))) == PETS


@pytest.mark.parametrize(
    "files",
    [
        {"000.tar": archive({"a.png": 110, "a.cls": "cat"}), "001.tar": archive({"a.png": 120, "a.cls": "dog\n"})},
        {"cat.zip": archive({"a.png": 110}, "zip"), "dog.tar.gz": archive({"a.png": 120}, "tar.gz")},
        {"part1.zip": archive({"part1/cat/a.png": 110}, "zip"), "part2.zip": archive({"part2/dog/a.png": 120}, "zip")},
        {"train-0.tar": archive({"cat/a.png": 110, "dog/a.png": 120}), "val-0.tar": archive({"cat/b.png": 130})},
        {"0.tar": archive({"a.png": 110, "b.png": 120}), "metadata.csv": "file_name,label\na.png,cat\nb.png,dog"},
    ],
    ids=["WebDataset", "an archive a class", "parts", "splits", "a table beside"],
)
def test_the_archives_in_a_folder_are_read(tmp_path, files, monkeypatch):
    monkeypatch.setattr(shards, "_MOST_OPEN", 1)
    assert named(load(write_files(tmp_path, files | {"preview.png": 200}))) == PETS


def test_a_stray_cls_file_is_no_label(tmp_path):
    files = {"cat/a.png": 110, "dog/a.png": 120, "dog/b.png": 120, "dog/b.cls": "\\ProvidesClass{b}"}
    assert named(load(write_files(tmp_path, files))) == PETS


def test_files_that_are_passed_over_are_named(tmp_path, capsys):
    photos = {"a.png": 110, "b.png": 120}
    for name, content in {"photos.tar": archive(photos), "more.h5": b"", "more.npy": b"", "labels.csv": "x"}.items():
        assert greys(load(write_files(tmp_path, photos | {name: content}))) == [110, 120]
        assert name in capsys.readouterr().err
    with pytest.raises(UserError, match=r"cut\.tar.*cut short"):
        load(write_files(tmp_path, {"cut.tar": archive(photos)[:600]}))


@pytest.mark.parametrize(
    ("train", "other"),
    [
        ("default/partial-train/0000", "default/partial-test/0000"),
        ("training-00000-of-00001", "evaluation-00000-of-00001"),
        ("split=train/part-0", "split=test/part-0"),
        ("data/train-00000-of-00001-9a0f", "data/extra-00000-of-00001-77c1"),
    ],
)
def test_parquet_splits_are_not_merged(tmp_path, train, other):
    write_files(tmp_path, {f"{train}.parquet": parquet(image=[110]), f"{other}.parquet": parquet(image=[120])})
    assert greys(load(tmp_path)) == [110] and sorted(greys(load(tmp_path, split="all"))) == [110, 120]


def test_parquet_splits_of_other_names_must_be_chosen(tmp_path):
    files = {"day-0-of-1.parquet": parquet(image=[110]), "night-0-of-1.parquet": parquet(image=[120])}
    with pytest.raises(UserError, match="day, night"):
        load(write_files(tmp_path, files))
    assert greys(load(tmp_path, split="night")) == [120]


def test_each_parquet_file_names_its_own_classes(tmp_path, capsys):
    files = {"pets/train.parquet": parquet(["cat", "dog"], image=[110, 120], label=[0, 1])}
    write_files(tmp_path, files | {"roads/train.parquet": parquet(["car", "bus"], image=[130, 140], label=[0, 1])})
    assert named(load(tmp_path)) == PETS | {130: "car", 140: "bus"} and "roads" in capsys.readouterr().err


@pytest.mark.parametrize(
    "keys",
    [
        ("x_train", "y_train", "x_test", "y_test"),
        ("train_images", "train_labels", "val_images", "val_labels"),
        ("trainX", "trainY", "testX", "testY"),
        ("images", "labels", "images2", "labels2"),
        ("arr_0", "arr_1", "arr_2", "arr_3"),
    ],
)
def test_npz_images_get_their_own_labels(tmp_path, keys, capsys):
    images = np.uint8([[110, 120], [130, 140]])[..., None, None] * np.ones((8, 8), np.uint8)
    arrays = dict(zip(keys, [images[0], ["cat", "dog"], images[1], ["eel", "cat"]], strict=True))
    np.savez(path := tmp_path / "set.npz", **arrays)
    assert named(load(path)) == PETS and named(load(path, image_key=keys[2])) == {130: "eel", 140: "cat"}
    if "test" in keys[2]:
        assert named(load(path, split="test")) == {130: "eel", 140: "cat"}
    np.savez(path, **{key: arrays[key] for key in keys[:3]})
    assert load(path, image_key=keys[2]).class_names == []


def idx(pixels):
    return struct.pack(f">{pixels.ndim + 1}I", 0x800 + pixels.ndim, *pixels.shape) + pixels.astype(np.uint8).tobytes()


def test_idx_labels_of_another_data_set_are_not_taken(tmp_path, capsys):
    files = {f"{name}/train-images-idx3-ubyte": idx(np.full((2, 8, 8), 110)) for name in ("digits", "shoes")}
    assert load(write_files(tmp_path, files | {"shoes/train-labels-idx1-ubyte": idx(np.arange(2))})).class_names == []
    assert "shoes" in capsys.readouterr().err


def test_emnist_is_upright(tmp_path):
    upright = np.random.default_rng(0).integers(0, 256, (2, 28, 28))
    files = {"emnist-digits-train-images-idx3-ubyte": idx(upright.transpose(0, 2, 1))}
    write_files(tmp_path / "EMNIST" / "raw", files | {"emnist-digits-train-labels-idx1-ubyte": idx(np.arange(2))})
    for source, args in [(tmp_path, {}), ("torchvision:EMNIST", {"root": str(tmp_path), "split": "digits"})]:
        assert np.array_equal(load_dataset(source, 28, args=args).fetch([0, 1])[0][:, 0], upright)
