"""Take each architecture of spandrel's from a file, through fine-tuning, to a file that spandrel reads again.

python benchmarks/spandrel_nets.py [NAME ...]

The nets are shallow, and have random weights. Each row says how far, in 8-bit levels,
`apply` and the export are from spandrel, and whether a resumed run ends bit for bit as an unbroken one.
"""

import argparse
import io
import tempfile
import warnings
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
import spandrel
import torch
from PIL import Image

import gan_ddp
from gan_ddp.cli.main import main as command
from gan_ddp.config.schema import NetConfig
from gan_ddp.errors import UserError, first_line
from gan_ddp.models.registry import build_nets
from gan_ddp.models.translation.spandrel_nets import architectures

# Depth costs time, and brings no other kind of layer.
SHALLOW = {
    **{name: {"depths": [4], "num_heads": [6]} for name in ("ATD", "CRAFT", "DRCT", "HAT", "Swin2SR", "SwinIR")},
    **{name: {"depth": [4], "num_heads": [2]} for name in ("DAT", "RGT")},
    **{name: {"n_blocks": 2} for name in ("MoESR", "PLKSR", "RealPLKSR", "SAFMN", "SAFMNBCIE")},
    "AuraSR": {
        "dim": 8,
        "style_network": {"dim_in": 8, "dim_out": 32, "depth": 2},
    },
    "DRUNet": {"nc": [16, 32, 64, 128]},
    "ESRGAN": {"num_blocks": 1},
    "FDAT": {"num_groups": 1},
    "FFTformer": {"num_blocks": [1, 1, 1], "num_refinement_blocks": 1},
    "GRL": {"depths": [4], "num_heads_window": [3], "num_heads_stripe": [3]},
    "IPT": {"num_layers": 1, "n_feats": 12},
    "KBNet_l": {"num_blocks": [1, 1, 1, 1], "num_refinement_blocks": 1},
    "KBNet_s": {"width": 16, "middle_blk_num": 1, "enc_blk_nums": [1, 1], "dec_blk_nums": [1, 1]},
    "MMRealSR": {"num_block": 1, "num_feats": [16] * 4},
    "MoSR": {"n_block": 2},
    "NAFNet": {"middle_blk_num": 1, "enc_blk_nums": [1, 1], "dec_blk_nums": [1, 1]},
    "RCAN": {"n_resgroups": 2, "n_resblocks": 2},
    "RestoreFormer": {"ch": 32, "num_res_blocks": 1},
    "SCUNet": {"config": [2] * 7},
    "SeemoRe": {"num_layers": 1},
    "Uformer": {"embed_dim": 8},
}
ON_REQUEST = {"GFPGAN", "LaMa"}  # One has a single size, too large for a CPU. The other needs masks, and is refused.
TRAINING = [
    "task={backbone: null, perceptual: 0}",
    "model.discriminator={name: compact, args: {width: 4}}",
    "data.held_out=0",
    "eval.every=0",
]
TRAINING += ["train={batch_size: 2, d_warmup_steps: 0, device: cpu, precision: fp32}", "log.every=1"]


def run(*arguments: object) -> str:
    with redirect_stdout(said := io.StringIO()), redirect_stderr(said):
        status = command([*map(str, arguments)])
    if status:
        raise UserError(said.getvalue().rpartition("error: ")[2])
    return said.getvalue()


def new_net(name: str) -> torch.nn.Module:
    for scale in (4, 2, 3, 1):
        try:
            config = NetConfig(name=f"spandrel:{name}", args={"scale": scale, **SHALLOW.get(name, {})})
            return build_nets(config, ["generator"], 48, 3, 0)["generator"]
        except UserError:
            if scale == 1:
                raise
    raise AssertionError


def levels_off(model: Path, file: Path, photo: Path) -> int:
    """Between what `apply` makes of `model`, and spandrel of `file`."""
    run("apply", model, photo, "--out", out := file.with_suffix(""))
    image = torch.from_numpy(np.array(Image.open(photo))).permute(2, 0, 1)[None] / 255
    torch.manual_seed(0)  # As `apply` does, for a net that draws noise.
    theirs = 255 * spandrel.ModelLoader().load_from_file(file)(image)[0].permute(1, 2, 0).numpy()
    return int(np.abs(np.asarray(Image.open(out / photo.name)) - theirs.round()).max())


def examine(name: str, folder: Path, cells: list[str]) -> None:
    net, file, photo = new_net(name), folder / "published.pth", folder / "photo.png"
    cells.append(f"x{net.scale}")
    torch.save({"params": net.published_state()}, file)
    random = np.random.default_rng(0)
    Image.fromarray(random.integers(0, 256, (26, 22, 3), np.uint8)).save(photo)
    np.save(folder / "photos.npy", random.integers(0, 256, (2, 96, 96, 3), np.uint8))
    cells.append(str(levels_off(file, file, photo)))

    train = ["train", f"run.init_from={file}", f"data.source={folder / 'photos.npy'}", *TRAINING]
    train += [f"data.resolution={max(16 * net.scale, 32)}", "task.degradation=jpeg"]
    run(*train, f"run.dir={folder / 'whole'}", "train.steps=2")
    tuned = gan_ddp.load_generator(folder / "whole").state_dict()
    moved = any(not torch.equal(tuned[key], each) for key, each in gan_ddp.load_generator(file).named_parameters())
    cells.append("yes" if moved else "NO: no weight moved")
    run("export", folder / "whole", "--out", folder / "tuned.pth")
    cells.append(str(levels_off(folder / "whole", folder / "tuned.pth", photo)))

    run(*train, f"run.dir={folder / 'broken'}", "train.steps=1")
    run(*train, f"run.dir={folder / 'broken'}", "train.steps=2")
    resumed = gan_ddp.load_generator(folder / "broken").state_dict()
    cells.append("yes" if all(torch.equal(each, resumed[key]) for key, each in tuned.items()) else "NO")
    try:
        run(*train, f"run.dir={folder / 'broken'}", "train.steps=3", "train.replay=true")
        cells.append("yes")
    except UserError as error:
        cells.append(f"no ({first_line(error)[:120]})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=sorted(architectures().keys() - ON_REQUEST), metavar="NAME")
    warnings.simplefilter("ignore")
    print(f"spandrel {spandrel.__version__}, torch {torch.__version__}\n")
    print("| Net | Scale | Applied | Trains | Exported | Resumes | Replays |\n" + "|---" * 7 + "|")
    for name in parser.parse_args().names:
        cells = [name]
        with tempfile.TemporaryDirectory() as folder:
            try:
                examine(name, Path(folder), cells)
            except Exception as error:  # The other rows are still worth having.
                cells.append(f"FAILED: {type(error).__name__}: {first_line(error)}")
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
