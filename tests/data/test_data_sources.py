import gzip
import hashlib
import json
import pickle
import shutil
import struct
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from picture_files import encoded, greys, named, write_files

from gan_ddp import UserError, load_dataset

PETS = {"cat/a.png": 10, "cat/indoor/b.png": 20, "собака/c.png": 30}
PET_NAMES = {10: "cat", 20: "cat", 30: "собака"}
LITTER = {"__MACOSX/cat/._a.png": b"x", "cat/._a.png": b"x", ".DS_Store": b"x", "Thumbs.db": b"x"}
LITTER |= {".ipynb_checkpoints/a.png": 99, "cat/@eaDir/a.png": 99, "notes/readme.txt": "hello"}
DEBIAN_FASHION = Path("/usr/share/datasets/fashion-mnist")


@pytest.mark.slow
def test_builtin_fashion():
    data = load_dataset("builtin:fashion", 28)
    images, labels = data.fetch(range(len(data)))
    assert images.shape == (5000, 1, 28, 28) and images.dtype == torch.uint8
    assert labels.bincount().tolist() == [500] * 10
    widths = {
        name: images[labels == index].float().mean((0, 1, 2)).gt(20).sum()
        for index, name in enumerate(data.class_names)
    }
    assert min(widths, key=widths.get) == "trouser"


def test_items_are_a_byte_image_and_an_int(tmp_path):
    data = load_dataset(write_files(tmp_path, {"b.png": 2, "a.png": 1, "more/c.png": 3}), 4)
    image, label = data[-1]
    assert (image.shape, image.dtype, label, type(label)) == ((3, 4, 4), torch.uint8, 0, int)
    assert greys(data) == [1, 2, 3] and data.class_names == [] and data.item_shape == (3, 4, 4)


def test_litter_is_neither_image_nor_class(tmp_path, capsys):
    run = {"runs/a/config.yaml": "", "runs/a/metrics.jsonl": "", "runs/a/samples/step-1.png": 99}
    write_files(tmp_path, PETS | LITTER | run)
    (tmp_path / "cat" / "loop").symlink_to(tmp_path)
    data = load_dataset(tmp_path, 4)
    assert named(data) == PET_NAMES and len(data) == 3 and data.class_names == ["cat", "собака"]
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "xztar"])
def test_an_archive_equals_its_folder(tmp_path, kind):
    folder = write_files(tmp_path / "pets", PETS | LITTER)
    data = load_dataset(shutil.make_archive(str(tmp_path / "my pets"), kind, tmp_path, "pets"), 4)
    assert named(data) == PET_NAMES and data.fingerprint == load_dataset(folder, 4).fingerprint


def test_a_loose_image_beside_class_folders_is_explained(tmp_path, capsys):
    with pytest.raises(UserError, match="no class labels"):
        load_dataset(write_files(tmp_path, PETS | {"cover.png": 5}), 4, conditional=True)
    assert "'cover.png' is in none of them" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("labels", "expected"),
    [([["00001/img1.png", 0], ["00000/img0.png", 2]], [2, 0]), (None, [0, 0])],
)
def test_stylegan_zip(tmp_path, labels, expected):
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        archive.writestr("00000/img0.png", encoded(10))
        archive.writestr("00001/img1.png", encoded(20))
        archive.writestr("dataset.json", json.dumps({"labels": labels}))
    data = load_dataset(tmp_path / "set.zip", 4)
    assert [label for _, label in data] == expected and data.class_names == (["0", "1", "2"] if labels else [])


def test_damaged_files_are_named_and_skipped_from_a_warm_cache_too(tmp_path, capsys):
    whole = encoded(40, (300, 300), "JPEG")
    write_files(tmp_path, PETS | {"cat/0-cut.jpg": whole[: len(whole) // 2], "cat/empty.png": b""})
    for _ in range(2):
        assert named(load_dataset(tmp_path, 4)) == PET_NAMES
        report = capsys.readouterr().err
        assert "cat/0-cut.jpg: image file is truncated" in report and "cat/empty.png: the file is empty" in report


@pytest.mark.parametrize(("good", "bad", "message"), [(30, 11, "Too many"), (1, 3, "Too many"), (0, 1, "No usable")])
def test_much_damage_stops(tmp_path, good, bad, message):
    write_files(tmp_path, {f"good{i}.png": i for i in range(good)} | {f"bad{i}.png": b"?" for i in range(bad)})
    with pytest.raises(UserError, match=rf"(?s){message}.*bad0\.png"):
        load_dataset(tmp_path, 4)


PIXELS = np.random.default_rng(0).integers(0, 256, (5, 8, 8, 3), np.uint8)


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "stored",
    [
        PIXELS,
        PIXELS.transpose(0, 3, 1, 2),
        np.asfortranarray(PIXELS),
        PIXELS / 255,
        (PIXELS / 127.5 - 1).astype(np.float32),
        PIXELS.astype(np.float32),
        PIXELS.astype(np.int64),
        PIXELS.astype(np.uint16) * 257,
        PIXELS[..., 0],
        PIXELS[:, None, :, :, 0],
    ],
)
def test_arrays(tmp_path, save, stored):
    save(tmp_path / "images", stored)
    images, _ = load_dataset(next(tmp_path.iterdir()), 8).fetch(range(5))
    assert np.allclose(images.permute(0, 2, 3, 1), PIXELS if stored.size == PIXELS.size else PIXELS[..., :1], 0, 1e-4)
    assert (images.dtype == torch.uint8) == (stored.dtype == np.uint8)


@pytest.mark.parametrize(
    "labels", [[1, 0, 1, 1, 0], [[1.0], [0.0], [1.0], [1.0], [0.0]], list("babba"), np.eye(2)[[1, 0, 1, 1, 0]]]
)
def test_npz_labels(tmp_path, labels):
    np.savez(tmp_path / "set.npz", x_test=PIXELS[:2], x_train=PIXELS, y_train=labels)
    assert [label for _, label in load_dataset(tmp_path / "set.npz", 4)] == [1, 0, 1, 1, 0]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": np.zeros((5, 784))}, "not a stack of images"),
        ({"images": PIXELS * np.nan}, "finite"),
        ({"images": PIXELS, "labels": [0, 1]}, "5 images but 2 labels"),
        ({"one": PIXELS, "two": PIXELS}, "image_key"),
        ({"images": np.array([{}], object)}, "plain arrays"),
    ],
)
def test_arrays_that_are_not_images(tmp_path, arrays, message):
    np.savez(tmp_path / "set.npz", **arrays)
    with pytest.raises(UserError, match=message):
        load_dataset(tmp_path / "set.npz")


def idx_files(pack):
    files = {}
    for split, values in {"train": [10, 20, 30], "t10k": [40]}.items():
        images = struct.pack(">4I", 0x803, len(values), 28, 28) + np.repeat(values, 784).astype(np.uint8).tobytes()
        labels = struct.pack(">2I", 0x801, len(values)) + bytes(value // 10 for value in values)
        files |= {f"{split}-images-idx3-ubyte": images, f"{split}-labels-idx1-ubyte": labels}
    return {f"{name}.gz": gzip.compress(content) for name, content in files.items()} if pack else files


@pytest.mark.parametrize("pack", [False, True])
def test_idx(tmp_path, pack):
    write_files(tmp_path, idx_files(pack) | {"preview.png": 1})
    data = load_dataset(tmp_path)
    assert named(data) == {10: "1", 20: "2", 30: "3"} and data.item_shape == (1, 32, 32)
    assert named(load_dataset(tmp_path, args={"split": "test"})) == {40: "4"}
    images = next(tmp_path.glob("train-images*"))
    images.write_bytes(images.read_bytes()[:-9])
    with pytest.raises(UserError, match="train-images"):
        load_dataset(tmp_path)


@pytest.mark.skipif(not DEBIAN_FASHION.is_dir(), reason="needs Debian's dataset-fashion-mnist")
@pytest.mark.slow
def test_fashion_idx_files_get_their_class_names():
    data, builtin = load_dataset(DEBIAN_FASHION, 28), load_dataset("builtin:fashion", 28)
    assert len(data) == 60_000 and data.class_names == builtin.class_names
    assert all(map(torch.equal, data.fetch(range(1000)), builtin.fetch(range(1000))))


def write_parquet(path, values, labels):
    images = [{"bytes": None if value is None else encoded(value), "path": None} for value in values]
    features = {"info": {"features": {"label": {"names": ["cat", "dog"], "_type": "ClassLabel"}}}}
    table = pa.table({"image": images, "label": labels}, metadata={"huggingface": json.dumps(features)})
    pq.write_table(table, path, row_group_size=2)


@pytest.mark.parametrize("cache", [True, False])
def test_parquet(tmp_path, cache, capsys):
    write_parquet(tmp_path / "train-00000-of-00002.parquet", [10, 20, 30], [0, 1, 1])
    write_parquet(tmp_path / "train-00001-of-00002.parquet", [40, 50, None], [1, 0, 0])
    write_parquet(tmp_path / "test-00000-of-00001.parquet", [60], [-1])
    data = load_dataset(tmp_path, 4, cache=cache)
    assert named(data) == {10: "cat", 20: "dog", 30: "dog", 40: "dog", 50: "cat"}
    assert data.fetch([4, 1, 1, 0, 3])[0][:, 0, 0, 0].tolist() == [50, 20, 20, 10, 40]
    assert "train-00001-of-00002.parquet, row 2" in capsys.readouterr().err
    test = load_dataset(tmp_path, 4, args={"split": "test"})
    assert greys(test) == [60] and test.class_names == []


def test_parquet_without_images(tmp_path):
    pq.write_table(pa.table({"url": ["a.png"]}), tmp_path / "links.parquet")
    with pytest.raises(UserError, match="no column of encoded images among: url"):
        load_dataset(tmp_path / "links.parquet")


def test_torchvision_downloads_once(tmp_path, monkeypatch):
    from torchvision.datasets import FashionMNIST

    files, requests = idx_files(pack=True), []

    class Mirror(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Mirror, directory=write_files(tmp_path / "mirror", files))) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(FashionMNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"])
        monkeypatch.setattr(FashionMNIST, "resources", [(n, hashlib.md5(c).hexdigest()) for n, c in files.items()])
        load = partial(load_dataset, "torchvision:FashionMNIST", cache_dir=tmp_path / "cache")
        try:
            data = load()
            downloads = len(requests)
            test = load(args={"split": "test"})
        finally:
            server.shutdown()
    assert named(data) == {10: "Trouser", 20: "Pullover", 30: "Dress"} and data.item_shape == (1, 32, 32)
    assert named(test) == {40: "Coat"} and len(requests) == downloads > 0


def test_torchvision_cifar(tmp_path, monkeypatch):
    from torchvision.datasets import CIFAR100

    batch = pickle.dumps({"data": np.repeat([[10], [20]], 3072, axis=1).astype(np.uint8), "fine_labels": [1, 0]})
    meta = pickle.dumps({"fine_label_names": ["apple", "bee"]})
    write_files(tmp_path / CIFAR100.base_folder, {"train": batch, "meta": meta})
    monkeypatch.setattr(CIFAR100, "train_list", [["train", None]])  # No checksum.
    monkeypatch.setattr(CIFAR100, "test_list", [])
    monkeypatch.setitem(CIFAR100.meta, "md5", None)
    assert named(load_dataset("torchvision:CIFAR100", args={"root": str(tmp_path)})) == {10: "bee", 20: "apple"}


def test_torchvision_celeba_from_a_root_of_ones_own(tmp_path, monkeypatch):
    from torchvision.datasets import CelebA

    tables = {"list_eval_partition": "a.png 0\nb.png 2\n", "identity_CelebA": "a.png 1\nb.png 2\n"}
    for name in ("list_bbox_celeba", "list_landmarks_align_celeba", "list_attr_celeba"):
        tables[name] = "2\nx y\na.png 1 -1\nb.png 1 1\n"
    write_files(tmp_path / "celeba", {f"{name}.txt": text for name, text in tables.items()})
    write_files(tmp_path / "celeba" / "img_align_celeba", {"a.png": 10, "b.png": 20})
    with pytest.raises(UserError, match="could not load CelebA"):
        load_dataset("torchvision:CelebA", args={"root": str(tmp_path)})
    monkeypatch.setattr(CelebA, "file_list", [])  # Its checksums are those of the real files.
    data = load_dataset("torchvision:celeba", args={"root": str(tmp_path), "split": "all"})
    assert greys(data) == [10, 20] and data.class_names == [] and data.item_shape == (3, 32, 32)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("builtin:fashoin", {}, "Did you mean 'builtin:fashion'"),
        ("torchvision:CIFAR1O", {}, "Did you mean 'cifar10'"),
        ("photo", {}, "Did you mean 'photos'"),
        ("~nobody-at-all/x", {}, "does not exist"),
        ("photos", {"args": {"lables": False}}, "Did you mean 'labels'"),
        ("photos", {"flipp": True}, "Did you mean 'flip'"),
        ("photos", {"resolution": 0}, "'resolution' is 0"),
        ("photos", {"conditional": True}, "no class labels"),
        ("photos/a.png", {}, "Set it to the folder"),
        ("texts", {}, "Found no images"),
        ("texts/a.txt", {}, "not a kind of file"),
        ("cut.zip", {}, "damaged or cut short"),
        ("cut.tar.gz", {}, "damaged or cut short"),
        ("cut.npy", {}, "Cannot read"),
        ("cut.npz", {}, "Cannot read"),
        ("cut.parquet", {}, "Cannot read"),
    ],
)
def test_mistakes_are_explained(tmp_path, monkeypatch, source, options, message):
    broken = {f"cut.{suffix}": b"PK\3\4" for suffix in ("zip", "tar.gz", "npy", "npz", "parquet")}
    monkeypatch.chdir(write_files(tmp_path, {"photos/a.png": 1, "texts/a.txt": "", **broken}))
    with pytest.raises(UserError, match=message):
        load_dataset(source, **options)


def test_home_and_spaces_in_the_path(tmp_path, monkeypatch):
    write_files(tmp_path / "My Pets", PETS)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert named(load_dataset("~/My Pets/", 4)) == PET_NAMES
