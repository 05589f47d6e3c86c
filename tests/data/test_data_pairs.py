"""The data of tasks from images to images. A picture's red and green say where a pixel is, its blue which it is."""

import io
import pickle
import random
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from launching import Job
from picture_files import sides_of, write_files
from PIL import Image

from gan_ddp import UserError, load_dataset
from gan_ddp.data import Batches, open_crops, open_data, open_pairs, open_unpaired
from gan_ddp.data.images.degradation import shrink
from gan_ddp.data.loading import data_config
from gan_ddp.data.store import store
from gan_ddp.distributed.group import Group
from gan_ddp.distributed.world import join_world


def picture(number, height=12, width=None):
    y, x = np.mgrid[:height, : width or height]
    return np.dstack([y, x, np.full_like(y, number)]).astype(np.uint8)


def encoded(pixels, format="PNG"):
    Image.fromarray(pixels).save(file := io.BytesIO(), format)
    return file.getvalue()


def folder(path, numbers, size=(12,), name="{}.png", change=lambda pixels: pixels):
    format = "BMP" if name.lower().endswith("bmp") else "PNG"
    return write_files(path, {name.format(n): encoded(change(picture(n, *size)), format) for n in numbers})


def negative(pixels):
    return 255 - pixels


def side_by_side(pixels):
    return np.hstack([negative(pixels), pixels])


def opened(opener, source="builtin:fashion", dataset=None, task=None, group=None, **keys):
    return opener(data_config(source=source, **{"resolution": 8} | keys), group or Group(), dataset, **task or {})


def everything(data, seed=None):
    return data.samples(range(len(data)), None if seed is None else range(seed, seed + len(data)))


def numbers(images):
    return images[:, 2, 0, 0].tolist()


def trained_and_held(data):
    return [sorted(numbers(everything(part)["target"])) for part in (data, data.held_out)]


@pytest.fixture
def two_folders(tmp_path):
    return {
        "source": folder(tmp_path / "B", range(20), name="sub/{}.png"),
        "inputs": folder(tmp_path / "A", range(20), name="sub/{}.BMP", change=negative),
    }


@pytest.mark.parametrize("layout", ["folders", "uncached", "archives", "input_left", "input_right", "arrays", "own"])
def test_a_pair_gets_one_crop_and_one_flip(layout, two_folders, tmp_path):
    keys, pictures = two_folders | {"cache": layout != "uncached"}, np.array([picture(n) for n in range(20)])
    if layout == "archives":
        keys["source"] = shutil.make_archive(tmp_path / "B", "gztar", tmp_path, "B")
        keys["inputs"] = shutil.make_archive(tmp_path / "A", "zip", tmp_path / "A")
    elif layout.startswith("input"):
        join = side_by_side if layout == "input_left" else lambda pixels: side_by_side(negative(pixels))
        keys = {"source": folder(tmp_path / "AB", range(20), change=join), "side_by_side": layout}
    elif layout == "arrays":
        keys = {"source": tmp_path / "y.npy", "inputs": tmp_path / "x.npy"}
        np.save(keys["source"], pictures), np.save(keys["inputs"], negative(pictures))
    elif layout == "own":
        keys = {"dataset": [(Image.fromarray(negative(pixels)), pixels) for pixels in pictures]}
    data = opened(open_pairs, jitter=1.5, **keys)
    train, held = trained_and_held(data)
    assert len(held) == 1 and sorted(train + held) == list(range(20))
    assert "19 pairs" in data.summary and "held out (a fixed share)" in data.summary

    items, inputs = sides_of(data.samples([0] * 200, range(200)))
    assert torch.equal(inputs, 255 - items)
    assert len({tuple(item[:2, 0, 0].tolist()) for item in items}) == 25
    assert everything(data.held_out, seed=5)["target"][0, :2, 0, 0].tolist() == [2, 2]
    items, inputs = sides_of(Batches(data, 0, 16, slice(None), True, "cpu").at(0))
    torch.testing.assert_close(inputs, -items)
    assert 0 < (items[:, 1, 0, 0] > items[:, 1, 0, 1]).sum() < 16
    assert len(items[:, 0, 0, 0].unique()) > 1
    assert [tuple(field.shape) for field in data.samples([], []).values()] == [(0, 3, 8, 8), (0, 3, 8, 8), (0,)]


def test_channels_follow_the_files_unless_they_are_set(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    pair = encoded(np.hstack([noise[..., [0, 0, 0]], noise]), "JPEG")
    source = write_files(tmp_path, {"a.jpg": pair, "b.jpg": pair})
    data = opened(open_pairs, source, side_by_side="input_left")
    assert (everything(data)["input"].shape[1], everything(data)["target"].shape[1]) == (1, 3)
    data = opened(open_pairs, source, side_by_side="input_left", input_channels=3, channels=1)
    assert (everything(data)["input"].shape[1], everything(data)["target"].shape[1]) == (3, 1)


def test_label_maps_keep_their_colours_and_drawings_are_blended(tmp_path):
    areas = np.kron(np.array([[0, 90], [200, 30]], np.uint8), np.ones((15, 15), np.uint8))
    lines = np.where(np.arange(30) % 7, 255, 0).astype(np.uint8)[None].repeat(30, axis=0)
    maps, drawings = (folder(tmp_path / n, range(3), change=lambda _, p=p: p) for n, p in (("m", areas), ("d", lines)))
    photos = folder(tmp_path / "photos", range(3), (30,))

    def values(field, source, inputs, **keys):
        data = opened(open_pairs, source, inputs=inputs, resolution=11, **keys)
        return set(everything(data)[field].unique().tolist()), data.summary

    for field, role, sides in (("input", "inputs", (photos, maps)), ("target", "targets", (maps, photos))):
        found, summary = values(field, *sides)
        assert found == {0, 30, 90, 200} and f"the {role} are label maps" in summary and summary.count("maps,") == 1
    assert len(values("input", photos, maps, label_maps="neither")[0]) > 4
    assert len(values("input", photos, drawings)[0]) > 2
    assert values("input", photos, drawings, label_maps="inputs")[0] == {0, 255}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"B/sub/lone.png": 1}, r"without an input:\n.*B/sub/lone.png"),
        ({"A/sub/lone.png": 1}, r"without a target:\n.*A/sub/lone.png"),
        ({"B/sub/3.jpg": 1}, r"ambiguous.*\n.*3.jpg\n.*3.png"),
        ({"A/sub/3.BMP": encoded(picture(3, 12, 14))}, r"differ in shape.*\n.*3.BMP is 14x12, .*3.png is 12x12"),
    ],
)
def test_files_that_do_not_pair_are_named(files, message, two_folders, tmp_path):
    write_files(tmp_path, files)
    with pytest.raises(UserError, match=message):
        opened(open_pairs, **two_folders)


def test_a_bad_file_is_skipped_with_its_partner(two_folders, tmp_path, capsys):
    write_files(tmp_path, {"A/sub/3.BMP": b"", "B/sub/7.png": b"text"})
    items, inputs = sides_of(everything(opened(open_pairs, held_out=0, **two_folders)))
    assert set(numbers(items)) == set(range(20)) - {3, 7} and torch.equal(inputs, 255 - items)
    said = capsys.readouterr().err
    assert all(name in said for name in ("A/sub/3.BMP: the file is empty", "B/sub/3.png", "B/sub/7.png", "A/sub/7.BMP"))


@pytest.mark.parametrize(
    ("opener", "keys", "message"),
    [
        (open_pairs, {"source": "AB"}, "data.inputs.*24x12.*data.side_by_side=input_left"),
        (open_pairs, {"source": "."}, r"data.side_by_side.*data.inputs=\S+/A data.source=\S+/B"),
        (open_pairs, {"source": "B"}, r"data.inputs=\S+/A data.source=\S+/B"),
        (open_pairs, {"dataset": [picture(0)]}, r"yield \(input, target\)"),
        (open_pairs, {"dataset": [(picture(0, 10, 14), picture(0))]}, "differ in shape"),
        (open_pairs, {"source": "B", "inputs": "absent"}, "data.inputs 'absent' does not exist"),
        (open_pairs, {"source": "B", "inputs": "A", "side_by_side": "input_left"}, "Set one of them"),
        (open_pairs, {"source": "B", "inputs": "A", "conditional": True}, "data.conditional=false"),
        (open_pairs, {"source": "odd", "side_by_side": "input_left"}, "not two equal halves"),
        (open_unpaired, {"source": "B"}, "data.inputs.*trainA and trainB"),
        (open_crops, {"source": "B", "resolution": 10, "task": {"scale": 4}}, "such as 12"),
        (open_crops, {"source": "B", "resolution": 16, "task": {"scale": 2}}, "data.resolution to 12"),
        (open_crops, {"source": "B", "inputs": "A", "task": {"scale": 2}}, "2 times its input's size"),
        (open_crops, {"source": "B", "inputs": "A"}, "data.inputs is set"),
        (open_crops, {"source": "B", "task": {"degradation": "realistc"}}, "Did you mean 'realistic'"),
        (open_crops, {"source": "held"}, "no train split"),
        (open_data, {"source": "B", "inputs": "A"}, "data.inputs.*task.name"),
        (open_data, {"source": "AB", "side_by_side": "input_left"}, "data.side_by_side.*task.name"),
    ],
)
def test_mistakes_are_explained(opener, keys, message, two_folders, tmp_path, monkeypatch):
    folder(tmp_path / "AB", [0], change=side_by_side)
    write_files(tmp_path, {"odd/0.png": encoded(picture(0, 12, 25)), "held/val/0.png": 0, "held/test/0.png": 0})
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        opened(opener, **keys)


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize(
    ("train", "held", "unused"),
    [
        ("train", "val", "test"),
        ("Training", "Test", None),
        ("train/cats", "validation/cats", None),
        ("DIV2K_train_HR", "DIV2K_valid_HR", None),
        ("train2017", "val2017", "test2017"),
    ],
)
def test_val_and_test_folders_are_never_trained_on(train, held, unused, inside, tmp_path):
    root = tmp_path / "set"
    folder(root / train, range(4)), folder(root / held, [10, 11]), unused and folder(root / unused, [20])
    data = opened(open_crops, root if inside else root / train)
    assert trained_and_held(data) == [[0, 1, 2, 3], [10, 11]] and "split" in data.summary


def test_pairs_are_held_out_from_the_first_split_that_both_sides_have(tmp_path):
    for side in "AB":
        folder(tmp_path / side / "train", range(3)), folder(tmp_path / side / "test", [9], name="0.png")
    folder(tmp_path / "A/val", [7])
    assert trained_and_held(opened(open_pairs, tmp_path / "B", inputs=tmp_path / "A")) == [[0, 1, 2], [9]]


def test_the_fingerprint_covers_both_sides_and_survives_copying(two_folders, tmp_path):
    first = opened(open_pairs, **two_folders)
    copies = {key: shutil.copytree(path, tmp_path / "copy" / key) for key, path in two_folders.items()}
    copy = opened(open_pairs, cache=False, **copies)
    assert (copy.fingerprint, trained_and_held(copy)) == (first.fingerprint, trained_and_held(first))
    changes = [{"jitter": 1.5}, {"held_out": 0.5}, {"label_maps": "inputs"}, {"input_channels": 1}]
    seen = {first.fingerprint, *(opened(open_pairs, **copies, **change).fingerprint for change in changes)}
    number = trained_and_held(first)[0][0]
    for name in (f"inputs/sub/{number}.BMP", f"source/sub/{number}.png"):
        write_files(tmp_path / "copy", {name: 5})
        seen.add(opened(open_pairs, **copies).fingerprint)
    assert len(seen) == 7


def test_the_cache_is_reused_repaired_and_not_pickled(tmp_path, monkeypatch):
    builds, write = [], store.write
    monkeypatch.setattr(store, "write", lambda *args, **options: builds.append(write(*args, **options)))
    keys = {"source": folder(tmp_path / "photos", range(3), (200,)), "cache_dir": tmp_path / "cache"}
    expected = everything(opened(open_crops, **keys), seed=0)["target"]
    pickled = pickle.dumps(opened(open_crops, **keys))
    assert len(builds) == 1 and len(pickled) < 20_000
    assert torch.equal(everything(pickle.loads(pickled), seed=0)["target"], expected)
    next((tmp_path / "cache").rglob("pixels.u8")).write_bytes(b"short")
    assert torch.equal(everything(opened(open_crops, **keys), seed=0)["target"], expected)


@pytest.mark.parametrize("layout", ["one folder", "archive", "two folders"])
@pytest.mark.parametrize("counts", [(3, 7), (7, 3)])
def test_unpaired_sets_are_all_used_and_cropped_apart(layout, counts, tmp_path):
    root, inputs, targets = tmp_path / "set", range(counts[0]), range(100, 100 + counts[1])
    for name, chosen in {"trainA": inputs, "trainB": targets, "testA": [50, 51], "testB": [150]}.items():
        folder(root / name, chosen)
    keys = {"source": root / "trainB", "inputs": root / "trainA"} if layout == "two folders" else {"source": root}
    if layout == "archive":
        keys = {"source": shutil.make_archive(root, "gztar", tmp_path, "set")}
    data = opened(open_unpaired, jitter=1.5, **keys)
    drawn = data.samples(np.arange(280) % 7, range(280))
    assert len(data) == 7
    assert set(zip(numbers(drawn["input"]), numbers(drawn["target"]), strict=True)) == {
        (a, b) for a in inputs for b in targets
    }
    assert (drawn["input"][:, 0, 0, 0] != drawn["target"][:, 0, 0, 0]).float().mean() > 0.5
    held = everything(data.held_out, seed=3)
    assert (numbers(held["input"]), numbers(held["target"])) == ([50, 51], [150, 150])


def test_a_users_targets_go_with_a_folder_of_unpaired_inputs(tmp_path):
    data = opened(open_unpaired, dataset=[picture(n) for n in range(100, 104)], inputs=folder(tmp_path, range(6)))
    train, held = everything(data), everything(data.held_out)
    assert sorted(numbers(train["input"]) + numbers(held["input"])) == list(range(6))
    assert set(numbers(train["target"])) ^ set(numbers(held["target"])) == set(range(100, 104))


@pytest.mark.parametrize("kind", ["cached", "uncached", "own"])
def test_crops_come_from_all_over_the_full_size_image(kind, tmp_path):
    keys = {"source": folder(tmp_path, [1], (40, 250)), "cache": kind == "cached"}
    data = opened(open_crops, **({"dataset": [picture(1, 40, 250)]} if kind == "own" else keys), task={"scale": 2})
    items, inputs = sides_of(data.samples([0] * 150, range(150)))
    for item, small in zip(items.permute(0, 2, 3, 1).numpy(), inputs.permute(0, 2, 3, 1).numpy(), strict=True):
        top, left = item[0, 0, :2]
        assert np.array_equal(item, picture(1, 40, 250)[top : top + 8, left : left + 8])
        assert np.array_equal(small, shrink(item, 2))
    assert items[:, 1].min() < 10 and items[:, 1].max() > 240 and items[:, 0].max() == 39
    assert data.samples([0])["target"][0, :2, 0, 0].tolist() == [16, 121]


def test_small_images_are_enlarged_only_where_that_teaches_no_blur(tmp_path, capsys):
    folder(tmp_path, range(3)), folder(tmp_path, [9], (6, 20))
    assert numbers(everything(opened(open_crops, tmp_path, held_out=0, task={"scale": 2}))["target"]) == [0, 1, 2]
    assert "left out" in (said := capsys.readouterr().err) and "9.png" in said
    whole = everything(opened(open_crops, tmp_path, held_out=0))
    assert numbers(whole["target"]) == [0, 1, 2, 9] and "input" not in whole
    assert "enlarged to fit" in capsys.readouterr().err


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(scale=st.integers(2, 4), height=st.integers(12, 40), width=st.integers(12, 40), suffix=st.booleans())
@pytest.mark.slow
def test_own_low_resolution_partners_are_cropped_and_turned_to_match(tmp_path_factory, scale, height, width, suffix):
    root = tmp_path_factory.mktemp("partners")
    large = folder(root / "HR", [1, 2], (height, width), change=lambda p: np.dstack([p[..., :2] // scale, p[..., 2]]))
    small = folder(root / "LR", [1, 2], (height // scale, width // scale), f"{{}}x{scale}.png" if suffix else "{}.png")
    data = opened(open_crops, large, inputs=small, resolution=12, held_out=0, task={"scale": scale, "turns": True})
    items, inputs = sides_of(data.samples([0, 1] * 20, range(40)))
    assert torch.equal(items, inputs.repeat_interleave(scale, 2).repeat_interleave(scale, 3))
    assert len({tuple((item[:2, 0, -1].int() - item[:2, 0, 0]).tolist()) for item in items}) == 4


class NoisyPairs:
    def __len__(self):
        return 6

    def __getitem__(self, index):
        target = torch.rand(5, 12, 12) + random.random()
        return -target[:2], target


def test_a_users_floats_keep_their_values():
    items, inputs = sides_of(everything(opened(open_pairs, dataset=NoisyPairs(), held_out=0), seed=0))
    assert items.shape == (6, 5, 12, 12) and torch.equal(inputs, -items[:, :2])
    items, inputs = sides_of(
        everything(opened(open_crops, dataset=[torch.full((2, 12, 12), 0.3)] * 3, task={"scale": 2}))
    )
    torch.testing.assert_close((items, inputs), (torch.full((3, 2, 8, 8), 0.3), torch.full((3, 2, 4, 4), 0.3)))


def test_an_image_is_not_mirrored_without_its_partner_of_floats():
    pairs = [(torch.from_numpy(picture(0, 8)).permute(2, 0, 1) / 127.5 - 1, picture(0, 8))] * 17
    items, inputs = sides_of(Batches(opened(open_pairs, dataset=pairs), 0, 16, slice(None), True, "cpu").at(0))
    torch.testing.assert_close(items, inputs)


def test_load_dataset_and_own_tasks_get_pairs(two_folders):
    data = load_dataset(resolution=12, **two_folders)
    given_image, target = data[-1]
    assert len(list(data)) == 19 and torch.equal(given_image, 255 - target)
    assert opened(open_data, resolution=12, task={"pairs": True}, **two_folders).fingerprint == data.fingerprint
    assert len(opened(open_pairs, dataset=data, resolution=12)) == 19


def read_all_kinds(root, group, start=0):
    """This rank's rows of the batches from `start` on, for each kind of data."""
    files = {"source": root / "B", "group": group, "cache_dir": root / f"cache{group.size}"}
    kinds = [
        opened(open_pairs, inputs=root / "A", jitter=1.5, **files),
        opened(open_unpaired, inputs=root / "A", jitter=1.5, **files),
        opened(open_crops, task={"scale": 2, "degradation": "realistic", "turns": True}, **files),
        opened(open_pairs, dataset=NoisyPairs(), group=group),
    ]
    rows, seen = slice(group.rank * 4 // group.size, (group.rank + 1) * 4 // group.size), []
    for data in kinds:
        batches = Batches(data, 3, 4, rows, True, "cpu")
        seen.append([sides_of(batches.at(position)) for position in range(start, 24, 4)])
        batches.close()
    return seen


def be_rank(root):
    builds, write = [], store.write
    store.write = lambda *args, **options: builds.append(write(*args, **options))
    with join_world("cpu", 60) as world:
        torch.save((read_all_kinds(root, world), len(builds)), root / f"rank{world.rank}.pt")


@pytest.mark.slow
def test_two_ranks_and_a_resumed_reader_see_what_one_rank_sees(two_folders, tmp_path):
    job = Job(be_rank, tmp_path, ranks=2)
    states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    alone = read_all_kinds(tmp_path, Group())
    assert states == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
    torch.testing.assert_close(read_all_kinds(tmp_path, Group(), 16), [kind[4:] for kind in alone], rtol=0, atol=0)
    job.expect(0)
    ranks = [torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2)]
    assert [builds for _, builds in ranks] == [3, 0]
    for (seen, _), rows in zip(ranks, (slice(0, 2), slice(2, 4)), strict=True):
        expected = [[[images[rows] for images in batch] for batch in kind] for kind in alone]
        torch.testing.assert_close(seen, expected, rtol=0, atol=0)


def halved(pixels):
    return pixels[::2, ::2]


@pytest.mark.parametrize(
    ("targets", "inputs"),
    [
        ("bird{}_HR_x2.png", "bird{}_LRBI_x2.png"),
        ("000{}.png", "000{}_bicLRx2.png"),
        ("normal0000{}.png", "low0000{}.png"),
        ("img_HR_{}.png", "img_LR_00{}.png"),
        ("ulm/ulm_{}_000019_leftImg8bit.png", "ulm/ulm_{}_000019_gtFine_labelIds.png"),
    ],
)
def test_names_that_say_their_side_are_paired_and_sizes_brought_to_one(targets, inputs, tmp_path, capsys):
    keys = {"source": folder(tmp_path / "B", range(9), (16,), targets), "held_out": 0}
    keys["inputs"] = folder(tmp_path / "A", range(9), (16,), inputs, halved)
    for data in (opened(open_pairs, **keys), opened(open_crops, task={"scale": 2}, **keys)):
        assert [numbers(side) for side in sides_of(everything(data))] == [list(range(9))] * 2
    assert f"A/{inputs.format(0)} to " in capsys.readouterr().err


@pytest.mark.parametrize("others", [["{}_color.png", "{}_labelIds.png"], ["1{}_LR.png"], ["{}_LR.png", "x_LR.png"]])
def test_names_without_one_clear_matching_are_refused(others, tmp_path):
    for name in others:
        folder(tmp_path / "A", range(3), name=name)
    with pytest.raises(UserError, match="no partner"):
        opened(open_pairs, folder(tmp_path / "B", range(3), name="{}_HR.png"), inputs=tmp_path / "A")


@pytest.mark.parametrize(
    ("targets", "inputs", "source_of_inputs"),
    [
        ("img_{}_SRF_2_HR.png", "img_{}_SRF_2_LR.png", "."),
        ("{}.png", "{}x2.png", "."),
        ("{}.png", "phone/{}.png", "phone"),
        ("original/{}.png", "LRbicx2/{}.png", "."),
        ("DIV2K_HR/{}.png", "DIV2K_LR_bicubic/X2/{}x2.png", "DIV2K_LR_bicubic/X2"),
        ("large/{}.png", "small/{}.png", "."),
    ],
)
def test_low_resolution_files_are_never_targets(targets, inputs, source_of_inputs, tmp_path):
    folder(tmp_path, range(3), (32,), targets), folder(tmp_path, range(3), (32,), inputs, lambda p: negative(halved(p)))
    for keys in ({}, {"inputs": tmp_path / source_of_inputs}):
        items, given = sides_of(everything(opened(open_crops, tmp_path, held_out=0, task={"scale": 2}, **keys)))
        assert numbers(items) == [0, 1, 2] and numbers(given) == ([255, 254, 253] if keys else [0, 1, 2])


def test_small_photos_with_ordinary_names_are_targets(tmp_path):
    folder(tmp_path, range(2), (32,), "cats/{}.png"), folder(tmp_path, range(2), (16,), "dogs/{}.png")
    folder(tmp_path, range(2), (16,), "dogs/yellow flower{}.png"), folder(tmp_path, [5], (16,), "beach_LR.png")
    assert len(opened(open_crops, tmp_path, held_out=0)) == 7


def test_targets_that_are_cut_out_train_with_their_alpha(tmp_path):
    def cut_out(pixels):
        return np.dstack([pixels, np.where(pixels[..., 0] < 4, 255, 0).astype(np.uint8)])

    objects, photos = folder(tmp_path / "B", range(4), (8,), change=cut_out), folder(tmp_path / "A", range(4), (8,))
    data = opened(open_pairs, objects, inputs=photos, held_out=0)
    given, target = data[1]
    assert (
        given.shape[0] == 3
        and target[:, 0, 0].tolist() == [0, 0, 1, 255]
        and target[:, 7, 0].tolist() == [255] * 3 + [0]
    )
    assert opened(open_pairs, objects, inputs=photos, channels=3).item_shape[0] == 3
    assert opened(open_crops, objects, task={"scale": 2}).input_shape == (4, 4, 4)
    folder(photos, [0], (8,), change=cut_out)
    assert opened(open_pairs, photos, inputs=objects).item_shape[0] == 3  # One logo among photos.
