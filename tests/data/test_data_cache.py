import argparse
import os
import pickle
import shlex
import shutil
from types import SimpleNamespace

import pytest
from picture_files import encoded, greys, named, write_files

from gan_ddp import UserError, load_dataset
from gan_ddp.cli import prepare
from gan_ddp.data import cache_root
from gan_ddp.data.fields import framing
from gan_ddp.data.store import store

FILES = {"cat/a.bmp": encoded(10, format="BMP"), "cat/b.png": 20, "dog/c.png": 30}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GAN_DDP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def photos(tmp_path):
    return write_files(tmp_path / "my photos", FILES)


@pytest.fixture
def decoded(monkeypatch):
    calls, decode = [], framing.decode_with_size
    monkeypatch.setattr(framing, "decode_with_size", lambda *args: calls.append(args) or decode(*args))
    return calls


def run_prepare(*arguments):
    parser = argparse.ArgumentParser()
    prepare.add_arguments(parser)
    prepare.run(parser.parse_args(map(str, arguments)))


def test_images_are_decoded_once_and_the_data_folder_is_left_alone(photos, decoded):
    before = sorted(photos.rglob("*"))
    assert greys(load_dataset(photos, 4)) == greys(load_dataset(photos, 4, 3, flip=True)) == [10, 20, 30]
    assert len(decoded) == 3 and sorted(photos.rglob("*")) == before
    with pytest.raises(UserError, match="inside the data folder"):
        load_dataset(photos, 4, cache_dir=photos / "cache")


def test_a_grey_entry_does_not_answer_for_a_colour_source(photos):
    assert load_dataset(photos, 4, 1).item_shape == (1, 4, 4)
    assert load_dataset(photos, 4).item_shape == (3, 4, 4)


def test_changed_files_are_noticed_and_old_entries_dropped(photos, cache):
    first = load_dataset(photos, 4)
    path = photos / "cat/a.bmp"
    status = path.stat()
    while path.stat().st_ctime_ns == status.st_ctime_ns:  # Until the file system's clock has ticked.
        path.write_bytes(encoded(11, format="BMP"))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert greys(load_dataset(photos, 4)) == [11, 20, 30]
    (photos / "cat/b.png").unlink()
    assert greys(load_dataset(write_files(photos, {"dog/d.png": 40}), 4)) == [11, 30, 40]
    assert len(list(cache.rglob(store.MANIFEST))) == 1
    assert greys(first) == [10, 20, 30]


def test_the_fingerprint_follows_content_not_place(photos, tmp_path):
    original = load_dataset(photos, 4).fingerprint
    copy = write_files(tmp_path / "copy", FILES)
    assert load_dataset(copy, 4).fingerprint == load_dataset(copy, 4, cache=False).fingerprint == original
    others = {load_dataset(copy, 8).fingerprint, load_dataset(copy, 4, 1).fingerprint}
    (copy / "cat/b.png").rename(copy / "dog/b.png")
    others.add(load_dataset(copy, 4).fingerprint)
    others.add(load_dataset(write_files(copy, {"dog/b.png": 21}), 4).fingerprint)
    assert len(others - {original}) == 4


def test_an_interrupted_build_leaves_nothing_to_find(photos, cache, monkeypatch):
    def interrupt(*_):
        assert [path.parent.suffix for path in cache.rglob("pixels.u8")] == [".partial"]
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(framing, "decode_with_size", interrupt)
        load_dataset(photos, 4)
    assert not list(cache.rglob("pixels.u8"))
    assert greys(load_dataset(photos, 4)) == [10, 20, 30]


@pytest.mark.parametrize("name", store.FILES)
def test_a_damaged_entry_is_rebuilt(photos, cache, name):
    load_dataset(photos, 4)
    os.truncate(next(cache.rglob(name)), 20)
    assert greys(load_dataset(photos, 4)) == [10, 20, 30]


def test_another_version_does_not_reuse_entries(photos, decoded, monkeypatch):
    load_dataset(photos, 4)
    monkeypatch.setattr(store, "VERSION", store.VERSION + 1)
    load_dataset(photos, 4)
    assert len(decoded) == 6


def test_a_full_disk_is_reported_first_and_decoding_on_the_fly_works(photos, cache, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
    with pytest.raises(UserError, match=r"need 144 bytes.*100 bytes free.*data\.cache=false"):
        load_dataset(photos, 4)
    assert not list(cache.rglob("pixels.u8"))
    data = load_dataset(write_files(photos, {"cat/0.png": b""}), 4, cache=False)
    assert named(data) == {10: "cat", 20: "cat", 30: "dog"} and not next(cache.rglob("pixels.u8")).stat().st_size
    (photos / "cat/b.png").unlink()
    with pytest.raises(UserError, match=r"cat/b\.png' changed during the run"):
        data[1]


def test_a_compressed_tar_needs_the_cache(photos, tmp_path):
    with pytest.raises(UserError, match="Unpack it"):
        load_dataset(shutil.make_archive(str(tmp_path / "photos"), "gztar", photos), cache=False)


def test_an_unwritable_cache_names_the_mend(photos, cache):
    cache.write_text("a file is in the way")
    with pytest.raises(UserError, match="GAN_DDP_CACHE"):
        load_dataset(photos)


def test_the_default_cache_follows_xdg(monkeypatch, tmp_path):
    monkeypatch.delenv("GAN_DDP_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_root() == tmp_path / "gan_ddp"


def test_pickling_does_not_copy_the_pixels(photos):
    pickled = pickle.dumps(load_dataset(photos, 256))
    assert len(pickled) < 10_000 and greys(pickle.loads(pickled)) == [10, 20, 30]


def test_prepare_reports_and_warms_the_cache(photos, decoded, capsys):
    run_prepare(write_files(photos, {"dog/bad.png": b""}), "--resolution", 4, "--arg", "labels=true")
    report = capsys.readouterr().out
    assert all(part in report for part in ["3 images of 4x4", "cat: 2", "dog: 1", "dog/bad.png: the file is empty"])
    decoded.clear()
    assert len(load_dataset(photos, 4, args={"labels": True})) == 3 and not decoded


def test_prepare_out_stands_on_its_own(photos, tmp_path, capsys, cache):
    out = tmp_path / "ready set"
    for resolution in (16, 8):
        run_prepare(photos, "--resolution", resolution, "--out", out)
    command = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert command == ["gan-ddp", "train", f"data.source={out}", "data.resolution=8"]
    fingerprint = load_dataset(photos, 8).fingerprint
    shutil.rmtree(photos)
    shutil.rmtree(cache)
    assert load_dataset(out, 8).fingerprint == fingerprint and not cache.exists()
    smaller = load_dataset(out, 4, 1)
    assert named(smaller) == {10: "cat", 20: "cat", 30: "dog"} and smaller.item_shape == (1, 4, 4)


def test_prepare_out_spares_other_files(photos, tmp_path):
    with pytest.raises(UserError, match="already holds other files"):
        run_prepare(photos, "--resolution", 4, "--out", write_files(tmp_path / "thesis", {"draft.tex": "x"}))
    with pytest.raises(UserError, match="inside the data folder"):
        run_prepare(photos, "--resolution", 4, "--out", photos / "ready")
