"""How ADA's probability moves."""

import pytest
import torch

from gan_ddp.distributed.draws import Draws
from gan_ddp.distributed.group import Group
from gan_ddp.errors import UserError
from gan_ddp.objectives.augment.augmentation import AUGMENTATIONS

SURE, UNSURE = torch.ones(10), torch.tensor([9.0] * 7 + [-0.1] * 3)  # Mean signs of 1 and 0.4.


def build(**args):
    return AUGMENTATIONS.build("ada", {"ramp_images": 100, "every": 2, **args}, "augment")


def train(ada, logits, steps, group=None):
    history = []
    for step in steps:
        ada.observe(logits)
        history.append(ada.advance(group or Group(), step, burn_in=step / 4)["augment/p"])
    return pytest.approx([p.item() for p in history], abs=1e-6)


def test_p_follows_overfitting_at_the_set_pace_between_zero_and_one():
    ada = build(probability=0.7)
    assert train(ada, SURE, range(1, 5)) == [0.7, 0.9, 0.9, 1]
    assert train(ada, UNSURE, range(5, 9)) == [1, 0.8, 0.8, 0.6]
    assert train(build(probability=0.1), UNSURE, range(1, 3)) == [0.1, 0]


def test_p_follows_the_scores_of_all_ranks():
    class WithAnUnsureRank(Group):
        def sum_(self, tensor):
            return tensor.add_(torch.tensor([-10.0, 10.0]))

    assert train(build(probability=0.5, every=1), SURE, [1], WithAnUnsureRank()) == [0.3]


def test_scores_that_are_not_numbers_leave_p_a_number():
    assert train(build(probability=0.5), torch.full((10,), torch.nan), range(1, 3)) == [0.5, 0.3]


def test_a_final_probability_follows_the_burn_in_whatever_the_scores():
    assert train(build(probability=0.2, final_probability=0.6), UNSURE, range(1, 5)) == [0.3, 0.4, 0.5, 0.6]


def test_the_state_dict_resumes_in_mid_interval():
    first, second = build(), build()
    train(first, SURE, range(1, 4))
    second.load_state_dict(first.state_dict())
    assert train(second, SURE, [4]) == [0.4]


def test_control_never_reads_the_device():
    ada = build(every=1).to("meta")
    ada.observe(SURE.to("meta"))
    assert ada.advance(Group(), 1, 0.0)["augment/p"].is_meta


@pytest.mark.parametrize("args", [{"groups": ["blur"]}, {"probability": 1.5}, {"every": 0}])
def test_bad_arguments_are_named(args):
    with pytest.raises(UserError, match=f"augment.{next(iter(args))}"):
        build(**args)


def test_colour_alone_has_its_share_of_p():
    images = torch.randn(64, 3, 8, 8)

    def augmented(group, **args):
        return build(groups=[group], **args)(images, Draws(("test",), 64))

    assert torch.equal(augmented("color", probability=0.8, color_share=0.5), augmented("color", probability=0.4))
    assert torch.equal(augmented("cutout", probability=0.8, color_share=0.5), augmented("cutout", probability=0.8))
