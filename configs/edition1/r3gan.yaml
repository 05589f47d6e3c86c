# The recipe of version 0.1.0, which the runs that it began go on with.
data:
  conditional: true
model:
  name: r3gan
  args: {width: 768}
loss:
  name: relativistic
  regularizers:
    r1: {gamma: 0.05, final_gamma: 0.005}
    r2: {gamma: 0.05, final_gamma: 0.005}
augment: {name: ada, groups: [blit, geometric, color, cutout], probability: 0.0, final_probability: 0.55}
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
  reuse_fakes: true
