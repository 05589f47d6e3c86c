# As stylegan3_t, for subjects that also turn.
# StyleGAN3-R (Karras et al., arXiv:2106.12423), 25 million images long. The model takes the paper's channels for
# its size: half as many at 256 as at the others.
# Departure: below 128 pixels, where the paper has no value, R1's gamma goes on falling with the number of pixels.
model:
  name: stylegan3_r
  args: {width: 512} # D's. G has twice as many channels.
loss:
  name: non_saturating
  regularizers:
    r1: {gamma: 0.0078125, every: 16}
augment: {name: ada, target: 0.6, ramp_images: 500000, blur_sigma: 10, blur_images: 200000}
optim:
  generator: {name: adam, lr: 2.5e-3, betas: [0.0, 0.99], eps: 1.0e-8}
  discriminator: {name: adam, lr: 2.0e-3, betas: [0.0, 0.99], eps: 1.0e-8}
schedule: {name: constant}
ema: {half_life_images: 10000, rampup: 0.05}
train:
  steps: 781250
  batch_size: 32

from_size:
  32: {loss.regularizers.r1.gamma: 0.03125}
  64: {loss.regularizers.r1.gamma: 0.125, eval.features: auto}
  128: {loss.regularizers.r1.gamma: 0.5}
  256: {loss.regularizers.r1.gamma: 2}
  512: {loss.regularizers.r1.gamma: 8}
  1024: {loss.regularizers.r1.gamma: 32}
fine_tuning:
  augment.ramp_images: 100000
  augment.blur_sigma: 0
  ema.rampup: null
