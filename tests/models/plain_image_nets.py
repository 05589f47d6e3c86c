"""The nets from images to images in stock operators, on the same weights, as their papers write them."""

import torch
import torch.nn.functional as F
from torch import nn

from gan_ddp.models.translation import autoencoder_layers


def conv(layer, x):
    return F.conv2d(x, layer.weight, layer.bias, layer.stride, layer.padding)


def leaky(x):
    return F.leaky_relu(x, 0.2)


def double(x):
    return F.interpolate(x, scale_factor=2)


def patchgan(net, x):
    features = [leaky(net.stem(x))]
    for block in net.blocks:
        features.append(leaky(block.norm(block.conv(features[-1]))))
    return net.score(features[-1]), features


def pix2pix_generator(net, x):
    skips = []
    for down in net.down:
        x = down.norm(down.conv(leaky(x) if skips else x))
        skips.append(x)
    skips.pop()
    for up in net.up:
        x = torch.cat([skips.pop(), up.dropout(up.norm(up.conv(F.relu(x))))], dim=1)
    return net.last(F.relu(x)).tanh()


def pix2pix_discriminator(net, x):
    if not hasattr(net, "scales"):
        return patchgan(net, x)
    pyramid = [x]
    for _ in net.scales[1:]:
        pyramid.append(F.avg_pool2d(pyramid[-1], 3, 2, 1, count_include_pad=False))
    return [patchgan(scale, level) for scale, level in zip(net.scales, pyramid, strict=True)]


def cyclegan_generator(net, x, reverse=False):
    def layer(part, x, margin=0):
        return F.instance_norm(part.conv(F.pad(x, [margin] * 4, mode="reflect") if margin else x))

    net = net.to_inputs if reverse else net.to_targets
    for part, margin in zip(net.down, (3, 0, 0), strict=True):
        x = F.relu(layer(part, x, margin))
    for block in net.blocks:
        x = x + layer(block.second, F.relu(layer(block.first, x, 1)), 1)
    for part in net.up:
        x = F.relu(layer(part, x))
    return net.last(F.pad(x, [3] * 4, mode="reflect")).tanh()


def cyclegan_discriminator(net, x, reverse=False):
    return patchgan(net.of_inputs if reverse else net.of_targets, x)


def dense_block(block, x):
    features = [x, leaky(conv(block.conv1, x))]
    for layer in (block.conv2, block.conv3, block.conv4):
        features.append(leaky(conv(layer, torch.cat(features, dim=1))))
    return x + 0.2 * conv(block.conv5, torch.cat(features, dim=1))


def esrgan_generator(net, images):
    x = (images + 1) / 2
    x = first = conv(net.conv_first, F.pixel_unshuffle(x, 2) if net.stride == 2 else x)
    for block in net.body:
        x = x + 0.2 * dense_block(block.rdb3, dense_block(block.rdb2, dense_block(block.rdb1, x)))
    x = first + conv(net.conv_body, x)
    for layer in (net.conv_up1, net.conv_up2):
        if isinstance(layer, nn.Conv2d):
            x = leaky(conv(layer, double(x)))
    x = conv(net.conv_last, leaky(conv(net.conv_hr, x)))
    if net.add_bicubic:
        x = x + F.interpolate((images + 1) / 2, scale_factor=net.scale, mode="bicubic")
    return 2 * x - 1


def esrgan_discriminator(net, x):
    x = leaky(conv(net.stem, x))
    if hasattr(net, "blocks"):
        for block in net.blocks:
            x = leaky(block.norm(block.conv(x)))
        return net.score(leaky(net.hidden(x.permute(0, 2, 3, 1).flatten(1)))).squeeze(1)
    skips = []
    for layer in net.down:
        skips.append(x)
        x = leaky(conv(layer, x))
    for layer in net.up:
        x = leaky(conv(layer, F.interpolate(x, scale_factor=2, mode="bilinear"))) + skips.pop()
    return conv(net.head[2], leaky(conv(net.head[1], leaky(conv(net.head[0], x)))))


def autoencoder_half(layers, x):
    for layer in layers:
        if isinstance(layer, autoencoder_layers.Block):
            hidden = conv(layer.conv2, F.silu(layer.norm2(conv(layer.conv1, F.silu(layer.norm1(x))))))
            x = hidden + (x if x.shape == hidden.shape else conv(layer.shortcut, x))
        elif isinstance(layer, autoencoder_layers.Attention):
            pixels = layer.norm(x).flatten(2).mT
            shares = (layer.query(pixels) @ layer.key(pixels).mT / x.shape[1] ** 0.5).softmax(dim=2)
            x = x + layer.output(shares @ layer.value(pixels)).mT.reshape(x.shape)
        elif isinstance(layer, autoencoder_layers.Halving):
            x = conv(layer, F.pad(x, (0, 1, 0, 1)))
        elif isinstance(layer, autoencoder_layers.Doubling):
            x = conv(layer, double(x))
        else:
            x = conv(layer, x) if isinstance(layer, nn.Conv2d) else layer(x)
    return x


def kl_generator(net, x):
    mean, _ = autoencoder_half(net.encoder, x).chunk(2, dim=1)
    return conv(net.last, autoencoder_half(net.decoder, mean))


def vq_generator(net, x):
    latents, codebook = autoencoder_half(net.encoder, x).permute(0, 2, 3, 1), net.codebook
    if net.unit_codes:
        latents, codebook = F.normalize(latents, dim=-1), F.normalize(codebook, dim=-1)
    chosen = codebook[torch.cdist(latents, codebook).argmin(dim=-1)]
    latents = latents + (chosen - latents).detach()
    return conv(net.last, autoencoder_half(net.decoder, latents.permute(0, 3, 1, 2)))


PLAIN = {
    "pix2pix": (pix2pix_generator, pix2pix_discriminator),
    "cyclegan": (cyclegan_generator, cyclegan_discriminator),
    "esrgan": (esrgan_generator, esrgan_discriminator),
    "autoencoder_kl": (kl_generator, patchgan),
    "vqgan": (vq_generator, patchgan),
}
