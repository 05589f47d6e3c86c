import hashlib

import pytest
import safetensors.torch
import torch
import torch_fidelity
from evaluation_cases import Items, Projector, points, random_images
from PIL import Image
from torch import nn
from torch_fidelity import feature_extractor_inceptionv3 as inception

from gan_ddp.config.schema import EvalConfig
from gan_ddp.data import load_dataset, to_float
from gan_ddp.distributed.group import Group
from gan_ddp.errors import UserError
from gan_ddp.evaluation import extractors
from gan_ddp.evaluation.evaluator import Evaluator

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def private_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("GAN_DDP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr(inception, "URL_INCEPTION_V3", (tmp_path / "absent.pth").as_uri())


@pytest.fixture(scope="module")
def seeded_inception(tmp_path_factory):
    """Stands in for the real weights, scaled so that an image's signal survives all the layers."""
    with pytest.MonkeyPatch.context() as patch, torch.random.fork_rng():
        patch.setattr(inception, "load_state_dict_from_url", lambda *args, **kwargs: {})
        patch.setattr(inception.FeatureExtractorInceptionV3, "load_state_dict", lambda *args: None)
        torch.manual_seed(0)
        network = inception.FeatureExtractorInceptionV3("seeded", ["2048"])
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(layer.weight)
    path = tmp_path_factory.mktemp("inception") / "seeded.pth"
    torch.save(network.state_dict(), path)
    return path


@pytest.mark.slow
def test_the_whole_inception_path_equals_torch_fidelity(seeded_inception, tmp_path, capsys):
    """From PNG files to scores. Twenty generated images, since the Inception Score has ten splits."""
    clothes = load_dataset("builtin:fashion").fetch(range(0, 5000, 190))[0]
    coloured = (clothes * torch.rand(len(clothes), 3, 1, 1, generator=torch.Generator().manual_seed(0))).byte()
    for folder, images in {"real": 255 - coloured[:6], "fake": coloured[6:26]}.items():
        (tmp_path / folder).mkdir()
        for index, image in enumerate(images):
            Image.fromarray(image.permute(1, 2, 0).numpy()).save(tmp_path / folder / f"{index:02}.png")

    config = EvalConfig(features="inception", weights=str(seeded_inception), batch_size=4)
    judge = Evaluator(config, load_dataset(tmp_path / "real"), None, Group())
    ours = judge.evaluate_data(load_dataset(tmp_path / "fake"))
    theirs = torch_fidelity.calculate_metrics(
        input1=str(tmp_path / "fake"),
        input2=str(tmp_path / "real"),
        feature_extractor_weights_path=str(seeded_inception),
        **{"fid": True, "kid": True, "isc": True, "kid_subset_size": 6, "batch_size": 4},
        **{"cuda": False, "cache": False, "verbose": False, "save_cpu_ram": True},
    )
    assert ours["frechet_distance"] == pytest.approx(theirs["frechet_inception_distance"], rel=1e-4)
    assert ours["kid"] == pytest.approx(theirs["kernel_inception_distance_mean"], rel=1e-4)
    assert ours["inception_score"] - 1 == pytest.approx(theirs["inception_score_mean"] - 1, rel=1e-4)
    assert "fid" not in ours
    assert "not the standard Inception" in capsys.readouterr().err


@pytest.mark.slow
def test_the_standard_inception_file_gives_fid_also_on_grey_images(seeded_inception, monkeypatch):
    checksum = hashlib.sha256(seeded_inception.read_bytes()).hexdigest()
    monkeypatch.setattr(extractors, "_STANDARD_INCEPTION_SHA256_PREFIX", checksum[:8])
    monkeypatch.setattr("gan_ddp.evaluation.distances.frechet_distance", lambda real, fake: 12.5)  # Checked above.
    data = Items(random_images(2, shape=(1, 8, 8)))
    judge = Evaluator(EvalConfig(features="inception", weights=str(seeded_inception)), data, None, Group())
    assert judge.default_metric == "fid"
    assert judge.evaluate_data(data)["fid"] == 12.5


@pytest.mark.slow
def test_real_dinov2_agrees_with_its_own_preprocessing_and_tells_trousers_from_shoes():
    from transformers import AutoImageProcessor, AutoModel

    images, labels = load_dataset("builtin:fashion").fetch(range(5000))
    batch = torch.cat([images[labels == 1][:3], images[labels == 7][:3]])
    extractor = extractors.build_extractor("dinov2", None, True, CPU)
    processor = AutoImageProcessor.from_pretrained(extractor.name, size={"shortest_edge": 224})
    pictures = [Image.fromarray(image[0].numpy()).convert("RGB") for image in batch[:2]]
    with torch.no_grad():
        features = extractor.extract(to_float(batch))
        expected = AutoModel.from_pretrained(extractor.name)(**processor(pictures, return_tensors="pt")).pooler_output
    assert torch.cosine_similarity(features[:2], expected).min() > 0.995  # Theirs rounds the enlarged image to uint8.
    nearest = torch.cdist(features, features).argsort()[:, :3]
    assert nearest.sort().values.tolist() == [[0, 1, 2]] * 3 + [[3, 4, 5]] * 3


def test_dinov2_loads_from_a_local_folder(tmp_path):
    from transformers import Dinov2Config, Dinov2Model

    Dinov2Model(Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2)).save_pretrained(tmp_path)
    for path in (tmp_path, tmp_path / "model.safetensors"):
        assert extractors.build_extractor("dinov2", str(path), True, CPU).extract(to_float(random_images(2))).shape == (
            2,
            16,
        )
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(UserError, match=r"is not 'dinov2'.*config\.json"):
        extractors.build_extractor("dinov2", str(tmp_path), True, CPU)


@pytest.mark.parametrize("name", ["weights.pth", "weights.safetensors"])
def test_a_users_module_gets_its_weights(name, tmp_path):
    module = Projector()
    (torch.save if name.endswith("pth") else safetensors.torch.save_file)(module.state_dict(), tmp_path / name)
    extractor = extractors.build_extractor("evaluation_cases:Projector", str(tmp_path / name), False, CPU)
    assert torch.equal(extractor.extract(points(4)), module(points(4)))


@pytest.mark.parametrize(
    ("features", "weights", "message"),
    [
        ("inceptoin", None, "Did you mean 'inception'"),
        ("inception", None, "Cannot get the Inception weights.*eval.weights"),
        ("inception", "missing.pth", "weights are not at"),
        ("inception", "other.pth", "does not hold weights for this Inception"),
        ("inception", "object.pth", "not a state dict of plain tensors"),
        ("pixels", "other.pth", "take no weights"),
        ("evaluation_cases:Projector", "other.pth", "does not fit"),
        ("evaluation_cases:Projector", None, r"fails on a batch of shape \(2, 3, 8, 8\)"),
        ("torch.nn:Linear", None, "callable with no arguments"),
        ("builtins:dict", None, "must return an nn.Module"),
        ("no_such_package:build", None, "Cannot import"),
    ],
)
def test_a_bad_extractor_is_refused_at_launch(features, weights, message, tmp_path):
    torch.save({"weight": torch.ones(1)}, tmp_path / "other.pth")
    torch.save(nn.Linear(1, 1), tmp_path / "object.pth")
    config = EvalConfig(features=features, weights=weights and str(tmp_path / weights))
    with pytest.raises(UserError, match=message):
        Evaluator(config, Items(random_images(4)), None, Group())


def test_image_networks_refuse_other_data():
    with pytest.raises(UserError, match="are for images"):
        Evaluator(EvalConfig(features="dinov2"), Items(points(4)), None, Group())


@pytest.mark.parametrize("features", ["inception", "dinov2"])
def test_a_missing_extra_is_named(features, monkeypatch):
    monkeypatch.setattr("lightning_utilities.core.imports.RequirementCache", lambda module: False)
    with pytest.raises(UserError, match=f"needs the '{features}' extra"):
        extractors.build_extractor(features, None, True, CPU)
