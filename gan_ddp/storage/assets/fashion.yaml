# The recipe of the pretrained generator `fashion`. Its data is Fashion-MNIST, by Zalando SE (MIT licence).
#   gan-ddp train --config gan_ddp/storage/assets/fashion.yaml
#   gan-ddp export runs/fashion --half --out gan_ddp/storage/assets/fashion.safetensors
data:
  source: /usr/share/datasets/fashion-mnist # Debian's dataset-fashion-mnist.
  resolution: 32
  conditional: true
model:
  name: dcgan
  args: {width: 48}
optim:
  generator: {name: adam, lr: 6.0e-4, betas: [0.5, 0.999]}
  discriminator: {name: adam, lr: 6.0e-4, betas: [0.5, 0.999]}
schedule: {name: linear, final_factor: 0.1}
ema: {half_life_images: 10000}
train:
  steps: 15000
  batch_size: 32
  reuse_fakes: true
log: {every: 500, sample_every: 2500}
eval: {every: 2500}
