# A baseline for small images, whose loss estimates a distance to the data.
# WGAN-GP (Gulrajani et al., arXiv:1704.00028): the CIFAR-10 ResNet.
# Departures: G's batch equals the critic's (the paper doubles it), and labels enter by projection, not a classifier.
model:
  name: wgan_gp
  args: {width: 128}
loss:
  name: wasserstein
  regularizers:
    gradient_penalty: {weight: 10}
optim:
  generator: {name: adam, lr: 2.0e-4, betas: [0.0, 0.9]}
  discriminator: {name: adam, lr: 2.0e-4, betas: [0.0, 0.9]}
schedule: {name: linear, final_factor: 0}
ema: {half_life_images: 10000} # The paper has no averaged generator.
train:
  steps: 100000
  batch_size: 64
  d_steps: 5

from_size:
  64: {eval.features: auto}
