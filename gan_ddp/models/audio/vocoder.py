"""What all vocoders share: their mel convention."""

from torch import Tensor, nn

from gan_ddp.data.sound.mel import Mel, MelSpectrogram
from gan_ddp.errors import UserError


class Vocoder(nn.Module):
    """From N x bands x frames to N x 1 x samples. `mel(waves)` makes the spectrograms that it takes."""

    reach: int  # How many frames to either side bear on a sample.

    def __init__(self, mel: Mel) -> None:
        super().__init__()
        self.mel, self.sample_rate = MelSpectrogram(mel), mel.rate

    def forward(self, mels: Tensor) -> Tensor:
        if mels.ndim != 3 or mels.shape[1] != self.mel.convention.bands:
            raise UserError(
                f"Mels are N x bands x frames, and these are {tuple(mels.shape)}. "
                f"Make them as G.mel does: {self.mel.convention}."
            )
        return self.synthesise(mels)

    def synthesise(self, mels: Tensor) -> Tensor:
        raise NotImplementedError
