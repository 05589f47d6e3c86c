"""The example notebook in a real kernel, and then what else a user does there."""

import base64
import io
import os
import sys
from collections import Counter

import nbformat
import numpy as np
import pytest
from launching import PATIENCE, ROOT, metrics
from nbclient import NotebookClient
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import gan_ddp

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "examples" / "first_gan.ipynb"
TRAIN = "gan_ddp.train(gan_ddp.load_config(None, tiny), data='photos'{})"
FURTHER = {
    "interrupted": f"""
import os, signal

class Interrupt:
    def on_step(self, run):
        if run.step == 3:
            os.kill(os.getpid(), signal.SIGINT)  # As the stop button does.

tiny = ["model.args.width=4", "train.steps=6", "log.every=1", "log.sample_every=2", "eval.every=0", "run.dir=<i>run"]
{TRAIN.format(", callbacks=[Interrupt()]")}""",
    "resumed": TRAIN.format(""),
    "finished": TRAIN.format(""),
    "mistaken": "gan_ddp.train('quickstart', data='no such folder')",
    "slow": """
from gan_ddp import console, notebook

notebook._SECONDS_UNSEEN = 0
with console.progress("<i>files", 2) as task:
    task.advance()""",
}


class Client(NotebookClient):
    """It also notes all that was shown, and was then replaced."""

    def process_message(self, msg, cell, cell_index):
        if msg["msg_type"] == "update_display_data":
            cell.metadata.setdefault("updates", []).append(msg["content"]["data"])
        return super().process_message(msg, cell, cell_index)


def shown(cell, kind):
    return [output.data[kind] for output in cell.outputs if kind in output.get("data", {})]


def said(cell):
    return "".join(output.get("text", "") for output in cell.outputs)


def bars(cell):
    return [text for text in shown(cell, "text/html") if "<progress" in text]


def pictures(cell):
    return [Image.open(io.BytesIO(base64.b64decode(each))) for each in shown(cell, "image/png")]


def shows_grid(cell, path):
    (picture,), grid = pictures(cell), Image.open(path)
    return np.array_equal(picture.resize(grid.size, Image.Resampling.NEAREST), grid)


def test_the_example_runs_and_shows_its_results_and_a_run_outlives_an_interrupt(tmp_path):
    book = nbformat.read(EXAMPLE, 4)
    example = [cell for cell in book.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in example)
    example[0].source += "\nSTEPS, PHOTOS = 10, 64"
    further = {name: nbformat.v4.new_code_cell(source) for name, source in FURTHER.items()}
    book.cells += further.values()

    client = Client(book, timeout=PATIENCE, allow_errors=True, resources={"metadata": {"path": tmp_path}})
    with client.setup_kernel(env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "IPYTHONDIR": str(tmp_path)}):
        for index, cell in enumerate(book.cells):
            client.execute_cell(cell, index)
        offered = client.wait_for_reply(client.kc.complete("gan_ddp."))["content"]["matches"]
    assert {*gan_ddp.__all__, "sample", "apply"} <= set(offered) and not {"Any", "sys", "lazy_loader"} & set(offered)

    assert [each for cell in example for each in cell.outputs if "ename" in each or each.get("name") == "stderr"] == []
    clothes, upscaling = (cell for cell in example if "gan_ddp.train" in cell.source)
    for cell, name in [(clothes, "clothes"), (upscaling, "x2")]:
        (bar,) = bars(cell)
        assert "10/10" in bar and "images/s" in bar
        assert shows_grid(cell, tmp_path / "runs" / name / "samples" / "step-00000010.png")
    grids = [each["text/plain"] for each in clothes.metadata.updates if "image/png" in each]
    assert grids == [f"step-{step:08d}.png" for step in range(1, 11)]
    assert any(" 0/10" in each.get("text/plain", "") for each in clothes.metadata.updates)
    assert "gan_ddp.sample('runs/clothes" in said(clothes) and "Training" not in said(clothes)
    assert Counter(len(pictures(cell)) for cell in example) == {1: 7, 0: 3}
    assert "checkerboard" in EventAccumulator(str(tmp_path / "runs/x2/tensorboard")).Reload().Tags()["images"]

    interrupted, resumed, finished, mistaken, slow = further.values()
    assert interrupted.outputs[-1].ename == "KeyboardInterrupt" and "3/6" in bars(interrupted)[0]
    assert [line["step"] for line in metrics(tmp_path / "<i>run")] == [1, 2, 3, 4, 5, 6]
    grids = [each["text/plain"] for each in resumed.metadata.updates if "image/png" in each]
    assert grids == [f"step-{step:08d}.png" for step in (2, 4, 6)]
    assert not bars(finished) and shows_grid(finished, tmp_path / "<i>run/samples/step-00000006.png")

    (error,) = mistaken.outputs
    assert error.traceback == [f"UserError: {error.evalue}"] and "no such folder" in error.evalue
    assert "Resuming <i>run from step 3" in said(resumed)
    assert "&lt;i&gt;files" in slow.metadata.updates[0]["text/html"] and not bars(slow)
