"""Images and sounds that callbacks log."""

import io

import numpy as np
import pytest
import torch
from launching import TOY, kill_and_resume
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import gan_ddp
from gan_ddp.training.callbacks.media import as_picture, as_sound


class Logger:
    def on_step(self, run):
        image = torch.full((1, 2, 2), 10 * run.step + run.rank, dtype=torch.uint8)
        run.log_image("samples", image)
        image.zero_()
        if run.rank == 1:
            run.log_sound("hum", torch.zeros(1, 1, 80), 8000)

    on_start = on_end = on_step


@pytest.mark.slow
def test_each_step_has_one_from_any_rank_however_the_run_was_resumed(tmp_path):
    kill_and_resume(run := tmp_path / "run", *TOY, "train.steps=4", ranks=2, callbacks=[Logger()])
    board = EventAccumulator(str(run / "tensorboard"), {"images": 0, "audio": 0}, purge_orphaned_data=False).Reload()
    images = [(each.step, Image.open(io.BytesIO(each.encoded_image_string))) for each in board.Images("logged/samples")]
    assert [(step, np.max(image)) for step, image in images] == [(step, 10 * step) for step in range(5)]
    assert [(each.step, each.sample_rate) for each in board.Audio("hum")] == [(step, 8000) for step in range(5)]
    assert len(list(run.glob("samples/*-hum.wav"))) == 5 and len(board.Images("samples")) == 1


def test_every_usual_form_of_an_image_gives_the_same_picture():
    pixels = np.random.default_rng(0).integers(0, 256, (6, 5, 3), np.uint8)
    expected = torch.tensor(pixels).permute(2, 0, 1)
    floats = (expected / 127.5 - 1).requires_grad_()
    for image in (pixels, Image.fromarray(pixels), expected, floats, floats[None]):
        assert torch.equal(as_picture(image), expected)
    assert torch.equal(as_picture(pixels[::-1, :, 0]), expected[:1].flip(1))
    assert as_picture(floats.expand(4, -1, -1, -1)).shape == (3, 16, 14)


@pytest.mark.parametrize(
    ("convert", "arguments", "message"),
    [
        (as_picture, [torch.zeros(9)], r"shape \(9,\)"),
        (as_picture, [torch.zeros(8, 8, 8)], "C x H x W"),
        (as_picture, [np.zeros((8, 8), int)], "int64"),
        (as_picture, ["a.png"], "this str"),
        (as_sound, [torch.zeros(2, 80), 8000], "one channel"),
        (as_sound, [torch.zeros(80), 0], "the rate 0"),
    ],
)
def test_what_cannot_be_logged_is_named(convert, arguments, message):
    with pytest.raises(gan_ddp.UserError, match=message):
        convert(*arguments)
