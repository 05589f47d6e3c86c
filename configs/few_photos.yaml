data: {resolution: 256, flip: true}
model:
  name: few_photos
  args: {width: 64, backbone: resnet18}
loss: {name: hinge}
augment: {name: diffaugment}
optim:
  generator: {name: adam, lr: 2.0e-4, betas: [0.0, 0.99]}
  discriminator: {name: adam, lr: 2.0e-4, betas: [0.0, 0.99]}
ema: {half_life_images: 20000}
train: {steps: 100000, batch_size: 16, sync_batchnorm: true}
