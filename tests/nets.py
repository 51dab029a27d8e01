"""Modules as people write them, each with something that a reading of class names would get wrong."""

import torch
from torch import nn
from torch.nn.functional import layer_norm, normalize


def convolutional(norm, outputs=5, activation=nn.ReLU):
    stages = [(nn.Conv2d(a, b, 3, 2, 1), norm(b), activation()) for a, b in ((3, 16), (16, 16), (16, 24), (24, 24))]
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, outputs))
    return nn.Sequential(*(layer for stage in stages for layer in stage), *head)


class ChannelsFirstNorm(nn.Module):
    """No subclass of any of torch's, with weights of another name and shape."""

    def __init__(self, width):
        super().__init__()
        self.gamma, self.beta = nn.Parameter(torch.rand(width, 1, 1) + 0.5), nn.Parameter(torch.rand(width, 1, 1))

    def forward(self, x):
        return layer_norm(x.movedim(1, -1), x.shape[1:2]).movedim(-1, 1) * self.gamma + self.beta


class OffsetNorm(nn.Module):
    """An RMSNorm that stores its weight less 1, and has no bias."""

    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(width))

    def forward(self, x):
        return x * x.square().mean(-1, keepdim=True).add(1e-6).rsqrt() * (1 + self.weight)


class FrozenNorm(nn.Module):
    """As DETR's is."""

    def __init__(self, width):
        super().__init__()
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, 0.1 * torch.rand(width) + (name in ("weight", "running_var")))

    def forward(self, x):
        return nn.functional.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias)


class Tokens(nn.Module):
    """A transformer whose tensors are (tokens, images, channels), with its layers added last first."""

    def __init__(self, norm=nn.LayerNorm, width=32):
        super().__init__()
        self.head, self.final = nn.Linear(width, 5), norm(width)
        self.mixers = nn.ModuleList(nn.MultiheadAttention(width, 2) for _ in range(4))
        self.norms = nn.ModuleList(norm(width) for _ in range(4))
        self.patches = nn.Conv2d(3, width, 8, 8, bias=False)

    def features(self, pixels):
        x = self.patches(pixels).flatten(2).permute(2, 0, 1)
        for norm, mixer in zip(reversed(self.norms), self.mixers, strict=True):
            x = x + mixer(*[norm(x)] * 3, need_weights=False)[0]
        return self.final(x.mean(0))

    def forward(self, pixels):
        return self.head(self.features(pixels))


class Windows(Tokens):
    """Its norms see each image as four entries of the batch."""

    def features(self, pixels):
        x = self.patches(pixels).flatten(2).mT.reshape(4 * len(pixels), -1, 32)
        for norm, mixer in zip(self.norms, self.mixers, strict=True):
            x = x + mixer.out_proj(norm(x)).tanh()
        return self.final(x.reshape(len(pixels), -1, 32).mean(1))


class ZeroShot(nn.Module):
    """CLIP with fixed text embeddings."""

    def __init__(self, tower, classes=5):
        super().__init__()
        self.tower = tower
        self.register_buffer("texts", normalize(torch.randn(classes, tower.config.projection_dim), dim=1))

    def forward(self, pixel_values):
        return 10 * normalize(self.tower(pixel_values=pixel_values).image_embeds, dim=1) @ self.texts.T


class Then(nn.Module):
    """A model, then a function of its logits."""

    def __init__(self, model, function):
        super().__init__()
        self.model, self.function = model, function

    def forward(self, pixels):
        output = self.model(pixels)
        return self.function(getattr(output, "logits", output))
