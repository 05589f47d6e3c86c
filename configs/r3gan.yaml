# High quality from plain nets and a stable loss, in a long run on GPUs.
# R3GAN (Huang et al., arXiv:2501.05441): the CIFAR-10 configuration, and below it those for FFHQ at 64 and 256 pixels.
# Each final_* value is reached on a cosine over the burn-in, the first 20 million images of 250.
# Departures: every size runs as long as CIFAR-10, and gamma at 128 is the geometric mean of its neighbours'.
data:
  conditional: true
  flip: true
model:
  name: r3gan
  args: {width: 768}
loss:
  name: relativistic
  regularizers:
    r1: {gamma: 0.05, final_gamma: 0.005}
    r2: {gamma: 0.05, final_gamma: 0.005}
augment: {name: ada, groups: [blit, geometric, color, cutout], probability: 0.0, final_probability: 0.55, color_share: 0.5}
optim:
  generator: {name: adam, lr: 2.0e-4, betas: [0.0, 0.9], final_beta2: 0.99}
  discriminator: {name: adam, lr: 2.0e-4, betas: [0.0, 0.9], final_beta2: 0.99}
schedule: {name: cosine, final_factor: 0.25, span: 0.08}
ema: {half_life_images: 0, final_half_life_images: 5000000, rampup: null}
train:
  steps: 488000
  batch_size: 512
  micro_batch_size: 64
  burn_in: 0.08
  fresh_reals: true

from_size:
  64:
    loss.regularizers: {r1: {gamma: 2, final_gamma: 0.2}, r2: {gamma: 2, final_gamma: 0.2}}
    augment.final_probability: 0.3
    ema.final_half_life_images: 500000
    train: {steps: 976000, batch_size: 256}
    eval.features: auto
  128:
    loss.regularizers: {r1: {gamma: 17, final_gamma: 1.7}, r2: {gamma: 17, final_gamma: 1.7}}
  256:
    loss.regularizers: {r1: {gamma: 150, final_gamma: 15}, r2: {gamma: 150, final_gamma: 15}}
