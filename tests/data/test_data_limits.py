"""Small files that claim or unpack to more than a machine has."""

import gzip
import io
import os
import resource
import struct
import tarfile
import threading
import time
import zipfile

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tifffile
from picture_files import encoded, png, write_files

from gan_ddp import UserError, load_dataset
from gan_ddp.data import limits
from gan_ddp.data.fields import framing
from gan_ddp.data.sources import parquet_files
from gan_ddp.data.store import scanning

GB = 10**9
pytestmark = pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")


@pytest.fixture(autouse=True)
def _one_more_gigabyte():
    """As under `ulimit -v`: to take what a header claims is to fail."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + GB, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.fixture(autouse=True)
def _two_threads(monkeypatch):
    monkeypatch.setattr(scanning, "decoding_threads", lambda: 2)  # Each takes address space.


def zip_claiming(size, name, content=b"x"):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)
        archive.getinfo(name).file_size = size
    return file.getvalue()


def tar_claiming(size, name):
    (member := tarfile.TarInfo(name)).size = size
    return gzip.compress(member.tobuf())


def npy_header(*shape):
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), {"descr": "|u1", "fortran_order": False, "shape": shape})
    return file.getvalue()


def tiff_claiming(**tags):
    tifffile.imwrite(file := io.BytesIO(), np.zeros((16, 16, 3), np.float32), photometric="rgb", tile=(16, 16))
    with tifffile.TiffFile(io.BytesIO(file.getvalue()), mode="r+b") as tiff:
        for name, value in tags.items():
            tiff.pages[0].tags[name].overwrite(value)
        tiff.filehandle.seek(0)
        return tiff.filehandle.read()


def idx_claiming(*shape):
    return gzip.compress(struct.pack(">4I", 0x803, *shape)) + os.urandom(3_000_000)


CLAIMS = {
    "a.zip": (lambda: zip_claiming(3 * GB, "a.png"), r"a\.png: its size, 3\.0 GB, is over the limit of 1\.0 GB"),
    "a.tar.gz": (lambda: tar_claiming(3 * GB, "a.png"), r"a\.png.*3\.0 GB, is over the limit"),
    "labels.tar.gz": (lambda: tar_claiming(3 * GB, "metadata.csv"), r"metadata\.csv.*over the limit"),
    "set/shard.zip": (lambda: zip_claiming(3 * GB, "a.png"), "over the limit"),
    "set/alpha.png": (lambda: png(22_000, 22_000, 8, 6, [b""]), r"22000x22000 pixels take 1\.9 GB, over the limit"),
    "set/colour.png": (lambda: png(22_000, 22_000, 8, 2, [b""]), "over the limit"),
    "set/deep.png": (lambda: png(18_000, 18_000, 16, 2, [b""]), "over the limit"),
    "set/within.png": (lambda: png(20_000, 20_000, 8, 6, [b""]), r"within\.png' is too large to read in the memory"),
    "set/page.tif": (lambda: tiff_claiming(ImageWidth=15_000, ImageLength=15_000), "over the limit"),
    "set/tile.tif": (lambda: tiff_claiming(TileWidth=16_000, TileLength=16_000), "over the limit"),
    "image.npz": (lambda: zip_claiming(4 * GB, "x.npy", npy_header(1, 60_000, 60_000)), "500,000,000 pixels"),
    "count.npz": (lambda: zip_claiming(4 * GB, "x.npy", npy_header(6 * 10**8, 1, 5)), "600,000,000 images"),
    "total.npz": (lambda: zip_claiming(2**47, "x.npy", npy_header(10**8, 1000, 1000)), r"unpacks to 100\.0 TB"),
    "within.npz": (lambda: zip_claiming(4 * GB, "x.npy", npy_header(3900, 1000, 1000)), "memory"),
    "set/short-images-idx3-ubyte.gz": (lambda: idx_claiming(2**32 - 1, 2**32 - 1, 28), "cut short"),
    "set/large-images-idx3-ubyte.gz": (lambda: idx_claiming(1, 50_000, 50_000), "500,000,000 pixels"),
    "set/many-images-idx3-ubyte.gz": (lambda: idx_claiming(3_000_000, 28, 28), "memory"),
}


@pytest.mark.parametrize("name", CLAIMS)
def test_claims_are_refused_with_their_cause(tmp_path, name):
    content, message = CLAIMS[name]
    with pytest.raises(UserError, match=message):
        load_dataset(write_files(tmp_path, {name: content()}) / name.partition("/")[0])


def test_an_oversized_file_among_sound_ones_is_named_and_skipped(tmp_path, capsys):
    os.truncate(write_files(tmp_path, {"a.png": 100, "b.png": 100}) / "b.png", 3 * GB)
    assert len(load_dataset(tmp_path)) == 1 and "b.png: its size, 3.0 GB, is over" in capsys.readouterr().err


def test_no_more_is_unpacked_than_a_header_declares(tmp_path):
    zeros = gzip.compress(bytes(10**7))
    content = gzip.compress(struct.pack(">4I", 0x803, 2, 8, 8) + bytes(128)) + zeros * 300
    assert len(load_dataset(write_files(tmp_path / "set", {"images-idx3-ubyte.gz": content}))) == 2


def test_a_parquet_row_group_is_judged_from_the_footer(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_files, "MAX_PACKED_BYTES", 10**6)
    pq.write_table(pa.table({"image": [encoded(100), bytes(3 * 10**6)]}), tmp_path / "a.parquet", compression="zstd")
    with pytest.raises(UserError, match=r"a\.parquet' unpacks from .* to 3\.0 MB, over the limit"):
        load_dataset(tmp_path)


def test_large_images_are_decoded_one_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "_LARGE_BYTES", 100)
    alone, decode = threading.Lock(), framing.decode_with_size

    def watched(*arguments):
        assert alone.acquire(blocking=False)
        time.sleep(0.01)
        alone.release()
        return decode(*arguments)

    monkeypatch.setattr(framing, "decode_with_size", watched)
    assert len(load_dataset(write_files(tmp_path, {f"{index}.png": 100 for index in range(8)}))) == 8
