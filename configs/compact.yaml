# A small, fast upscaler, or tuning a published one on your images.
# Real-ESRGAN's small net: G alone on Charbonnier, then against a U-Net D. It is also the recipe for spandrel's nets.
# No paper gives its settings. D and the perceptual layers follow Real-ESRGAN, and the weights of MS-SSIM and the colour
# term follow traiNNer-redux. They have not been tuned together. The patch suits every scale.
task:
  name: upscale
  scale: 4
  degradation: bicubic
  l1: 0
  charbonnier: 1
  ms_ssim: 0.5
  color: 1
  perceptual: 0.02
  adversarial: 0.02
  backbone: vgg16
  layers: {conv1_2: 0.1, conv2_2: 0.1, conv3_3: 1, conv4_3: 1, conv5_3: 1}
data: {resolution: 192, flip: true}
model:
  name: compact
  args: {width: 64}
loss: {name: non_saturating}
optim:
  generator: {name: adam, lr: 1.0e-4, betas: [0.9, 0.99]}
  discriminator: {name: adam, lr: 1.0e-4, betas: [0.9, 0.99]}
ema: {half_life_images: 11085} # A decay of 0.999 a step.
train: {steps: 300000, pretrain_steps: 200000, pretrain_lr: 5.0e-4, batch_size: 16, g_first: true, reuse_fakes: true}

fine_tuning:
  train: {steps: 100000, pretrain_steps: 0}
