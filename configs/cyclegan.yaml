# Turning one kind of image into another, from two sets without pairs.
# CycleGAN (Zhu et al., arXiv:1703.10593): 200 epochs of 1,300 images. Give data.inputs, or a folder with trainA and trainB.
task: {name: cycle, cycle: 10, identity: 5, pool: 50}
data: {resolution: 256, jitter: 1.117, flip: true}
model:
  name: cyclegan
  args: {width: 64}
loss: {name: least_squares}
optim:
  generator: {name: adam, lr: 2.0e-4, betas: [0.5, 0.999]}
  discriminator: {name: adam, lr: 2.0e-4, betas: [0.5, 0.999]}
schedule: {name: linear, hold: 0.5}
ema: {half_life_images: 0}
train: {steps: 260000, batch_size: 1, g_first: true, reuse_fakes: true}

from_size:
  64: {eval.features: auto}
