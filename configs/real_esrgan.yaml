# Upscaling photos that are blurred, noisy or compressed, with a large net.
# Real-ESRGAN (Wang et al., arXiv:2107.10833): a million steps of G alone on L1, then 400,000 against a U-Net D.
# Departure: no queue mixes the batches, as each pair draws its own degradation.
task:
  name: upscale
  scale: 4
  degradation: {preset: realistic}
  sharpen: true
  turns: false
  l1: 1
  perceptual: 1
  adversarial: 0.1
  backbone: vgg19
  layers: {conv1_2: 0.1, conv2_2: 0.1, conv3_4: 1, conv4_4: 1, conv5_4: 1}
data: {resolution: 256, flip: true}
model:
  name: esrgan
  args: {width: 64, discriminator: unet}
loss: {name: non_saturating}
optim:
  generator: {name: adam, lr: 1.0e-4, betas: [0.9, 0.99]}
  discriminator: {name: adam, lr: 1.0e-4, betas: [0.9, 0.99]}
ema: {half_life_images: 33254} # A decay of 0.999 a step.
train: {steps: 1400000, pretrain_steps: 1000000, pretrain_lr: 2.0e-4, batch_size: 48, g_first: true, reuse_fakes: true}

fine_tuning:
  train: {steps: 400000, pretrain_steps: 0}
