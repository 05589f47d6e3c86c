"""Our metrics against torch-fidelity, prdc and SciPy, on the same features."""

import prdc
import pytest
import scipy.stats
import torch
from torch_fidelity import metric_fid, metric_isc, metric_kid, metric_prc

from gan_ddp.distributed.group import Group
from gan_ddp.evaluation import distances
from gan_ddp.evaluation.neighbours import neighbour_metrics

TOLERANCE = 1e-4


def feature_sets(real_count, fake_count, width):
    """Correlated and non-negative, as a network's features are."""
    random = torch.Generator().manual_seed(real_count)
    mixing = torch.randn(8, width, generator=random) / 3
    real, fake = (torch.randn(count, 8, generator=random) for count in (real_count, fake_count))
    sides = real @ mixing, (0.8 * fake + 0.3) @ mixing
    return [(side + 0.05 * torch.randn(side.shape, generator=random)).relu() for side in sides]


SIZES = pytest.mark.parametrize("sizes", [(2100, 1300, 48), (200, 310, 64), (50, 50, 256)], ids=str)


@SIZES
def test_frechet_distance_equals_torch_fidelity(sizes):
    real, fake = feature_sets(*sizes)
    statistics = [metric_fid.fid_features_to_statistics(side) for side in (fake, real)]
    expected = metric_fid.fid_statistics_to_metric(*statistics, verbose=False)["frechet_inception_distance"]
    assert distances.frechet_distance(real, fake) == pytest.approx(expected, rel=TOLERANCE)


@pytest.mark.parametrize("sizes", [(2100, 1300, 16), (200, 310, 64), (3100, 300, 16)], ids=str)
@pytest.mark.slow
def test_kid_equals_torch_fidelity(sizes):
    real, fake = feature_sets(*sizes)
    expected = metric_kid.kid_features_to_metric(fake, real, kid_subset_size=min(1000, *sizes[:2]), verbose=False)
    assert distances.kernel_distance(real, fake) == pytest.approx(
        expected["kernel_inception_distance_mean"], rel=TOLERANCE
    )


@SIZES
def test_neighbour_metrics_equal_prdc_and_torch_fidelity(sizes):
    real, fake = feature_sets(*sizes)
    ours = neighbour_metrics(real, fake, Group())
    with_3, with_5 = (prdc.compute_prdc(real.numpy(), fake.numpy(), nearest_k=k) for k in (3, 5))
    expected = {name: with_3[name] for name in ("precision", "recall")}
    expected |= {name: with_5[name] for name in ("density", "coverage")}
    assert ours == pytest.approx(expected, rel=TOLERANCE)
    assert 0 < ours["recall"] < 1
    theirs = metric_prc.prc_features_to_metric(fake, real, verbose=False)
    assert (ours["precision"], ours["recall"]) == pytest.approx((theirs["precision"], theirs["recall"]), rel=TOLERANCE)


def test_inception_score_equals_torch_fidelity():
    features, classifier = feature_sets(507, 30, 64)
    expected = metric_isc.isc_features_to_metric(features @ classifier.T)["inception_score_mean"]
    assert expected > 1.5
    assert distances.inception_score(features, classifier) == pytest.approx(expected, rel=TOLERANCE)


@pytest.mark.parametrize("counts", [(300, 300), (211, 1300)], ids=str)
def test_sliced_wasserstein_in_one_dimension_is_the_wasserstein_distance(counts):
    real, fake = feature_sets(*counts, 1)
    expected = scipy.stats.wasserstein_distance(real[:, 0], fake[:, 0])
    assert distances.sliced_wasserstein(real, fake) == pytest.approx(expected, rel=1e-9)


def test_sliced_wasserstein_of_a_shift_is_its_mean_projection():
    real, _ = feature_sets(100, 2, 3)
    shifted = real + torch.tensor([0.0, 2.0, 0.0])
    # A unit vector's coordinate in three dimensions is uniform on [-1, 1].
    assert distances.sliced_wasserstein(real, shifted, directions=4096) == pytest.approx(1.0, rel=0.03)
