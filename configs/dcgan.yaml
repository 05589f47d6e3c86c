# A simple baseline for small images, and a start for your own nets.
# DCGAN: Radford et al., arXiv:1511.06434.
# Departures: 64 base channels, as is usual, where the paper's figure has 128; normal latents, not uniform;
# samples come from an averaged generator.
data:
  resolution: 64
model:
  name: dcgan
  args: {width: 64, latent_dim: 100}
loss:
  name: non_saturating
optim:
  generator: {name: adam, lr: 2.0e-4, betas: [0.5, 0.999]}
  discriminator: {name: adam, lr: 2.0e-4, betas: [0.5, 0.999]}
train:
  steps: 20000
  batch_size: 128

from_size:
  128: {eval.features: auto}
