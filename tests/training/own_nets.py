"""Nets and data as people bring them from tutorials and other trainers. They make and judge 8x8 images."""

import torch
from torch import nn


def build(channels, num_classes, g: str = "Maker", d: str = "Judge"):
    return globals()[g](channels), globals()[d](channels)


class Maker(nn.Module):
    latent_dim = 4

    def __init__(self, channels):
        super().__init__()
        self.layer = nn.Linear(4, channels * 64)

    def finish(self, x):
        return x.tanh()

    def forward(self, z, labels=None):
        return self.finish(self.layer(z)).view(z.shape[0], -1, 8, 8)


class Judge(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv, self.score = nn.Conv2d(channels, 2, 4, 4), nn.Linear(8, 1)

    def features(self, x):
        return self.conv(x).sigmoid().flatten(1)

    def forward(self, x, labels=None):
        return self.score(self.features(x))


class SigmoidMaker(Maker):
    def finish(self, x):
        return x.sigmoid()


class StretchedSigmoidMaker(Maker):
    def finish(self, x):
        return 2 * x.sigmoid() - 1


class SigmoidJudge(Judge):
    def forward(self, x):
        return super().forward(x).sigmoid().view(-1, 1).squeeze(1)


class SoftmaxJudge(Judge):
    def forward(self, x):
        return [super().forward(x), self.features(x).softmax(1)[:, 0]]


class LazyMaker(Maker):
    def __init__(self, channels):
        super().__init__(channels)
        self.layer = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(channels * 64))


class LazyViewingJudge(Judge):
    def __init__(self, channels):
        super().__init__(channels)
        self.conv, self.score = nn.LazyConv2d(2, 4, 4), nn.LazyLinear(1)

    def features(self, x):
        return self.conv(x).view(len(x), -1)


class IdleLazyJudge(Judge):
    def __init__(self, channels):
        super().__init__(channels)
        self.idle = nn.LazyLinear(1)


class LazyPenalty(nn.LazyLinear):
    def __init__(self):
        super().__init__(1)

    def forward(self, scene):
        return super().forward(scene.reals.flatten(1)).mean()


class ChoosyJudge(Judge):
    """Only some samples pass the extra layer, so a pass, a micro-batch or a rank may go without it."""

    def __init__(self, channels):
        super().__init__(channels)
        self.extra = nn.Linear(8, 8)

    def features(self, x):
        rows = zip(super().features(x), x[:, 0, 0, 0] * 1000 % 1 < 0.15, strict=True)
        return torch.stack([row + self.extra(row) if is_chosen else row for row, is_chosen in rows])


class TwoHeadedJudge(Judge):
    aside = None

    def __init__(self, channels):
        super().__init__(channels)
        self.extra = nn.Linear(8, 2)

    def forward(self, x):
        TwoHeadedJudge.aside = self.extra(self.features(x))
        return super().forward(x)


class AsideLoss(nn.Module):
    def forward(self, scene):
        scene.logits("fake")
        return TwoHeadedJudge.aside.square().mean()


class InsistentMaker(Maker):
    def forward(self, z, labels):
        return super().forward(z)


class KeywordMaker(Maker):
    def forward(self, z, *, labels):
        return super().forward(z)


class DecoratedMaker(Maker):
    @torch.autocast("cpu", enabled=False)
    def forward(self, z):
        return super().forward(z)


class TalkativeMaker(Maker):
    def forward(self, z):
        return super().forward(z), {"latents": z}


class ListingMaker(Maker):
    def forward(self, z):
        return [super().forward(z)]


class TwoClassMaker(Maker):
    def __init__(self, channels):
        super().__init__(channels)
        self.embed = nn.Embedding(2, 4)

    def forward(self, z, labels):
        return super().forward(z + self.embed(labels.long()))


class TutorialMaker(nn.ConvTranspose2d):
    latent_dim = 4

    def __init__(self, channels):
        super().__init__(4, channels, 8)


class ViewingTranslator(nn.Conv2d):
    def __init__(self, channels):
        super().__init__(channels, channels, 1)

    def forward(self, x, labels):
        return super().forward(x).view(len(x), -1).tanh().view_as(x)


class WiderJudge(Judge):
    def __init__(self, channels):
        super().__init__(channels)
        self.conv, self.score = nn.Conv2d(channels, 3, 4, 4), nn.Linear(12, 1)


class FrozenJudge(Judge):
    def __init__(self, channels):
        super().__init__(channels)
        self.requires_grad_(False)


def floats(low: float, high: float, last: bool = False, side: int = 8):
    return [torch.linspace(low, high, side**2).view((side, side, 1) if last else (1, side, side))] * 12


def holed():
    return [torch.full((1, 8, 8), torch.nan), *floats(-1, 1) * 2]


def mixed():
    return [*floats(-1, 1), torch.zeros(1, 8, 8, dtype=torch.uint8)]


def build_square(resolution):
    return nn.Linear(4, resolution // 4), nn.Linear(4, 1)
