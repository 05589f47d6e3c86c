# Sharp x4 upscaling of clean images, with a large net.
# ESRGAN (Wang et al., arXiv:1809.00219): a million steps of G alone on L1, then 400,000 against D.
# Departure: the first stage's rate is flat.
task: {name: upscale, scale: 4, l1: 0.01, perceptual: 1, adversarial: 0.005, backbone: vgg19}
data: {resolution: 128, flip: true}
model:
  name: esrgan
  args: {width: 64}
loss: {name: relativistic_average}
optim:
  generator: {name: adam, lr: 1.0e-4, betas: [0.9, 0.99]}
  discriminator: {name: adam, lr: 1.0e-4, betas: [0.9, 0.99]}
schedule: {name: step, at: [50000, 100000, 200000, 300000], factor: 0.5}
ema: {half_life_images: 11085} # A decay of 0.999 a step.
train: {steps: 1400000, pretrain_steps: 1000000, pretrain_lr: 2.0e-4, batch_size: 16, g_first: true, reuse_fakes: true}

fine_tuning:
  train: {steps: 400000, pretrain_steps: 0}
