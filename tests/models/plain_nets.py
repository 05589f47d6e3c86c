"""The zoo's nets as their papers describe them, in stock operators, on the weights of a zoo net.

`PLAIN[name]` holds two functions, `(G, z, labels) -> images` and `(D, images, labels) -> logits`. The ResNets' are
for any of wgan_gp, sngan and biggan. StyleGAN2's does not mix styles.
"""

import torch
import torch.nn.functional as F
from torch import nn

from gan_ddp.models.generation.biggan import ConditionalNorm, SelfAttention


def stock(layer, x):
    return nn.Conv2d.forward(layer, x)


def lowpass(x):
    line = x.new_tensor([1, 3, 3, 1]) / 8
    return torch.outer(line, line).repeat(x.shape[1], 1, 1, 1)


def filter_up(x):
    return F.conv_transpose2d(x, 4 * lowpass(x), stride=2, padding=1, groups=x.shape[1])


def filter_down(x):
    return F.conv2d(x, lowpass(x), stride=2, padding=1, groups=x.shape[1])


def filter_only(x, padding):
    return F.conv2d(x, lowpass(x), padding=padding, groups=x.shape[1])


def conditional_norm(layer, x, condition):
    x = layer.norm(x)
    if isinstance(layer, ConditionalNorm):
        return x * (1 + layer.gain(condition))[..., None, None] + layer.shift(condition)[..., None, None]
    if layer.num_classes:
        return x * layer.gains[condition, :, None, None] + layer.biases[condition, :, None, None]
    return x


def up_block(block, x, condition):
    y = F.interpolate(F.relu(conditional_norm(block.norm1, x, condition)), scale_factor=2)
    y = stock(block.conv2, F.relu(conditional_norm(block.norm2, stock(block.conv1, y), condition)))
    return y + stock(block.shortcut, F.interpolate(x, scale_factor=2))


def down_block(block, x):
    y = stock(block.conv2, F.relu(stock(block.conv1, x if block.first else F.relu(x))))
    if block.first:
        return F.avg_pool2d(y, 2) + stock(block.shortcut, F.avg_pool2d(x, 2))
    y = y + (x if isinstance(block.shortcut, nn.Identity) else stock(block.shortcut, x))
    return F.avg_pool2d(y, 2) if block.halve else y


def attention(layer, x):
    keys, values = F.max_pool2d(stock(layer.key, x), 2), F.max_pool2d(stock(layer.value, x), 2)
    shares = torch.einsum("nchw,nck->nhwk", stock(layer.query, x), keys.flatten(2)).softmax(3)
    return x + layer.gate * stock(layer.output, torch.einsum("nhwk,nck->nchw", shares, values.flatten(2)).contiguous())


def first_map(G, z):
    return G.project(z).view(len(z), 4, 4, -1).permute(0, 3, 1, 2).contiguous()


def last_map(G, x):
    return stock(G.to_image[2], F.relu(G.to_image[0](x))).tanh()


def resnet_generator(G, z, labels):
    x = first_map(G, z)
    for block in G.blocks:
        x = up_block(block, x, labels)
    return last_map(G, x)


def biggan_generator(G, z, labels):
    chunks = z.view(len(z), len(G.blocks) + 1, -1)
    x = first_map(G, chunks[:, 0])
    for index, block in enumerate(G.blocks):
        chunk = chunks[:, index + 1]
        x = up_block(block, x, chunk if labels is None else torch.cat([chunk, G.embed(labels)], 1))
        if isinstance(G.attention[index], SelfAttention):
            x = attention(G.attention[index], x)
    return last_map(G, x)


def resnet_discriminator(D, x, labels):
    for block in D.blocks:
        x = attention(block, x) if isinstance(block, SelfAttention) else down_block(block, x)
    features = F.relu(x).mean((2, 3)) if D.average else F.relu(x).sum((2, 3))
    return D.score(features)[:, 0] + (0 if labels is None else (D.embed(labels) * features).sum(1))


def activate(x):
    return F.leaky_relu(x, 0.2) * 2**0.5


def equalised(layer):
    return layer.weight / layer.weight[0].numel() ** 0.5


def dense(layer, x, rate=1.0):
    return F.linear(x, equalised(layer) * rate, layer.bias * rate)


def modulated(layer, x, w, demodulate=True, double=False):
    """Each sample has its own weights, and is one group of a grouped convolution."""
    weight = equalised(layer) * dense(layer.affine, w)[:, None, :, None, None]
    if demodulate:
        weight = weight / (weight.square().sum((2, 3, 4), keepdim=True) + 1e-8).sqrt()
    x = x.reshape(1, -1, *x.shape[2:])
    if double:
        x = F.conv_transpose2d(x, weight.transpose(1, 2).flatten(0, 1), stride=2, groups=len(w))
    else:
        x = F.conv2d(x, weight.flatten(0, 1), padding=weight.shape[-1] // 2, groups=len(w))
    x = x.reshape(len(w), -1, *x.shape[2:])
    return 4 * filter_only(x, 1) if double else x


def stylegan2_generator(G, z, labels):
    inputs = [z] if labels is None else [z, G.mapping.embed(labels)]
    w = torch.cat([x / (x.square().mean(1, keepdim=True) + 1e-8).sqrt() for x in inputs], 1)
    for layer in G.mapping.layers:
        w = activate(dense(layer, w, rate=0.01))
    x, images = G.constant.repeat(len(z), 1, 1, 1), None
    for index, layer in enumerate(G.convs):
        x = modulated(layer, x, w, double=index % 2 == 1)
        noise = torch.randn_like(x[:, :1]) if G.training else layer.fixed_noise
        x = activate(x + layer.noise_strength * noise + layer.bias[:, None, None])
        if index % 2 == 0:
            head = G.to_images[index // 2]
            image = modulated(head, x, w, demodulate=False) + head.bias[:, None, None]
            images = image if images is None else filter_up(images) + image
    return images


def stylegan2_discriminator(D, x, labels):
    x = activate(F.conv2d(x, equalised(D.from_image), D.from_image.bias))
    for block in D.blocks:
        y = activate(F.conv2d(x, equalised(block.conv1), block.conv1.bias, padding=1))
        y = activate(F.conv2d(filter_only(y, 2), equalised(block.conv2), block.conv2.bias, stride=2))
        x = y if block.shortcut is None else (y + F.conv2d(filter_down(x), equalised(block.shortcut))) / 2**0.5
    deviations = [
        (group.var(0, correction=0) + 1e-8).sqrt().mean().expand(len(group), 1, 4, 4) for group in x.split(D.group_size)
    ]
    x = activate(F.conv2d(torch.cat([x, torch.cat(deviations)], 1), equalised(D.conv), D.conv.bias, padding=1))
    scores = dense(D.score, activate(dense(D.dense, x.flatten(1))))
    return scores[:, 0] if labels is None else (scores * F.normalize(D.embed(labels))).sum(1)


def bottlenecks(blocks, x):
    for block in blocks:
        x = x + stock(block.contract, F.leaky_relu(stock(block.mix, F.leaky_relu(stock(block.expand, x), 0.2)), 0.2))
    return x


def transition(layer, x):
    return x if isinstance(layer, nn.Identity) else stock(layer, x)


def r3gan_generator(G, z, labels):
    x = G.basis * G.project(z if labels is None else torch.cat([z, G.embed(labels)], 1))[:, :, None, None]
    x = bottlenecks(G.stages[0], x)
    for layer, stage in zip(G.transitions, G.stages[1:], strict=True):
        x = bottlenecks(stage, filter_up(transition(layer, x)))
    return stock(G.to_image, x)


def r3gan_discriminator(D, x, labels):
    x = stock(D.from_image, x)
    for level, (layer, *blocks) in enumerate(D.stages):
        x = bottlenecks(blocks, transition(layer, filter_down(x) if level else x))
    scores = D.score(F.conv2d(x, D.basis.weight[:, None], groups=x.shape[1]).flatten(1))
    return scores[:, 0] if labels is None else (scores * D.embed(labels)).sum(1)


PLAIN = {
    "wgan_gp": (resnet_generator, resnet_discriminator),
    "sngan": (resnet_generator, resnet_discriminator),
    "biggan": (biggan_generator, resnet_discriminator),
    "stylegan2": (stylegan2_generator, stylegan2_discriminator),
    "r3gan": (r3gan_generator, r3gan_discriminator),
}
