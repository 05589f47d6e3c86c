# A stable baseline for small images, with or without classes.
# SNGAN (Miyato et al., arXiv:1802.05957): the CIFAR-10 ResNet with the hinge loss.
# data.conditional=true adds conditional batch norm and the projection discriminator (arXiv:1802.05637).
# Departure: G's batch equals D's (the paper doubles it).
model:
  name: sngan
  args: {width: 128}
loss: {name: hinge}
optim:
  generator: {name: adam, lr: 2.0e-4, betas: [0.0, 0.9]}
  discriminator: {name: adam, lr: 2.0e-4, betas: [0.0, 0.9]}
schedule: {name: linear, final_factor: 0}
ema: {half_life_images: 10000} # The paper has no averaged generator.
train:
  steps: 50000
  batch_size: 64
  d_steps: 5

from_size:
  64: {eval.features: auto}
