"""Whatever is done to a file, our parsers end in a result or a `UserError`."""

import gzip
import io
import json
import random
import struct
from collections import Counter

import numpy as np
import pytest
import tifffile
from picture_files import encoded, read_image, write_files

from gan_ddp import UserError
from gan_ddp.data.sources.arrays import open_npz
from gan_ddp.data.sources.containers import Folder
from gan_ddp.data.sources.files import Files
from gan_ddp.data.sources.idx import open_idx

PIECES = [b'"', b",", b";", b"\n", b"\r", b"\0", b"\xff\xff\xff\xff", b"\0\0\0\0", b"[", b"{", b"]", b"}", b":", b"\\"]
PIECES += [
    b"null",
    b"NaN",
    b"-Infinity",
    b"1e999",
    b"1e+99",
    b"-1",
    b"9" * 5000,
    b"[" * 2000,
    b"\\ud800",
    b"\xef\xbb\xbf",
]
ROWS = [("a.png", "cat"), ("b.png", 3), ("c.png", "café")]
TABLES = {
    "metadata.csv": "file_name,label,split\n" + "".join(f'{name},"{label}",train\n' for name, label in ROWS),
    "metadata.jsonl": "\n".join(json.dumps({"file_name": name, "label": label}) for name, label in ROWS),
    "dataset.json": json.dumps({"labels": [["a.png", 0], ["b.png", [0, 1]], ["c.png", 2]]}),
}


def mutated(content, draws, within=None):
    content = bytearray(content)
    for _ in range(draws.randint(1, 3)):
        start, piece = draws.randrange(min(within or len(content), len(content)) + 1), draws.choice(PIECES)
        piece = draws.choice([piece, piece, draws.randbytes(1), bytes([draws.randrange(6)]), b""])
        content[start : draws.choice([start, start + 1, start + len(piece), start + len(piece), None])] = piece
    return bytes(content)


def fuzz(attempt, rounds):
    outcomes = Counter()
    for seed in range(rounds):
        try:
            attempt(random.Random(seed))
            outcomes["read"] += 1
        except UserError:
            outcomes["refused"] += 1
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
    assert min(outcomes["read"], outcomes["refused"]) >= rounds // 100, outcomes


def read_whole(source):
    for index in range(len(source)):
        source.read(index)
    assert not source.labels.class_names or len(source.labels.indices) == len(source)
    assert source.labels.indices.max(initial=-1) < len(source.labels.class_names)
    "".join(source.labels.class_names).encode()  # They go into files.


@pytest.mark.parametrize("name", TABLES)
def test_label_tables(tmp_path, name):
    folder = Folder(write_files(tmp_path, {"a.png": b"", "b.png": b"", "c.png": b"", name: b""}))

    def attempt(draws):
        (tmp_path / name).write_bytes(mutated(TABLES[name].encode(draws.choice(["utf-8"] * 3 + ["utf-16"])), draws))
        read_whole(Files(folder))

    fuzz(attempt, 400)


@pytest.mark.slow
def test_idx(tmp_path):
    files = {
        tmp_path / "train-images-idx3-ubyte": struct.pack(">4I", 0x803, 2, 5, 5) + bytes(range(50)),
        tmp_path / "train-labels-idx1-ubyte": struct.pack(">2I2B", 0x801, 2, 0, 1),
    }

    def attempt(draws):
        spoilt, stage = draws.choice(list(files)), draws.choice(["plain", "packed after", "packed before"])
        for path, content in files.items():
            content = gzip.compress(content, mtime=0) if stage == "packed before" else content
            content = mutated(content, draws, 20) if path == spoilt else content
            path.write_bytes(gzip.compress(content) if stage == "packed after" else content)
        read_whole(open_idx(list(files)))

    fuzz(attempt, 800)


def test_npz(tmp_path):
    np.savez(file := io.BytesIO(), images=np.zeros((2, 5, 5), np.uint8), labels=[0, 1], class_names=["a", "b"])

    def attempt(draws):
        (tmp_path / "set.npz").write_bytes(mutated(file.getvalue(), draws))
        read_whole(open_npz(tmp_path / "set.npz"))

    fuzz(attempt, 400)


@pytest.mark.filterwarnings("ignore")
def test_deep_images(tmp_path):
    files = [encoded(999, mode="I;16")]
    for shape, options in {(6, 6): {}, (6, 6, 4): {"photometric": "rgb", "compression": "lzw"}}.items():
        tifffile.imwrite(file := io.BytesIO(), np.arange(np.prod(shape), dtype=np.uint16).reshape(shape), **options)
        files.append(file.getvalue())

    def attempt(draws):
        (tmp_path / "image").write_bytes(mutated(draws.choice(files), draws, 250))
        assert read_image(tmp_path / "image", 4, 3).shape == (3, 4, 4)

    fuzz(attempt, 500)
