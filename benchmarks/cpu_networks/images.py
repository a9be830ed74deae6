"""Video, segmentation and generative networks. Each function returns a module and its inputs."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional
from torchvision import models

from benchmarks.cpu_networks.layers import Net, conv, hugging_face, residual, step, unet


def conv_lstm():
    def forward(net, frames):
        state = cell = torch.zeros(1, 32, 32, 32)
        for frame in frames.unbind(1):
            keep, take, show, new = net.gates(torch.cat([net.stem(frame), state], 1)).chunk(4, 1)
            cell = keep.sigmoid() * cell + take.sigmoid() * new.tanh()
            state = show.sigmoid() * cell.tanh()
        return state

    net = Net(forward, stem=conv(2, 3, 16, 3, 2), gates=nn.Conv2d(48, 128, 3, padding=1))
    return net, torch.randn(1, 8, 3, 64, 64)


def r2plus1d():
    return models.video.r2plus1d_18(), torch.randn(1, 3, 4, 56, 56)


def r3d():
    return models.video.r3d_18(), torch.randn(1, 3, 4, 64, 64)


def s3d():
    return models.video.s3d().features, torch.randn(1, 3, 8, 96, 96)


def temporal_shift():
    def shifted(x):
        part = x.shape[1] // 8
        return torch.cat([x[:, :part].roll(1, 0), x[:, part : 2 * part].roll(-1, 0), x[:, 2 * part :]], 1)

    net = models.mobilenet_v2()
    for block in net.features:
        if getattr(block, "use_res_connect", False):
            block.conv.insert(0, step(shifted))
    return net, torch.randn(8, 3, 112, 112)


def video_mae():
    sizes = {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536, "num_hidden_layers": 3}
    net = hugging_face(
        "VideoMAEModel", "VideoMAEConfig", "pixel_values", image_size=128, num_frames=8, **sizes
    )
    return net, torch.randn(1, 8, 3, 128, 128)


def x3d():
    layers, inner = [conv(3, 3, 24, (1, 3, 3), (1, 2, 2))], 24
    for width in (24, 48, 96):
        wide = width * 9 // 4
        layers.append(conv(3, inner, width, 1, (1, 2, 2)))
        for _ in range(2):
            spread = conv(3, wide, wide, 3, groups=wide, then=nn.SiLU)
            layers.append(
                residual(conv(3, width, wide, 1), spread, conv(3, wide, width, 1, then=nn.Identity))
            )
        inner = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool3d(1)), torch.randn(1, 3, 4, 160, 160)


def _segmenter(build):
    return Net(lambda net, x: net.model(x)["out"], model=build(weights_backbone=None))


def deeplab():
    return _segmenter(models.segmentation.deeplabv3_mobilenet_v3_large), torch.randn(1, 3, 320, 320)


def erfnet():
    def halve(inner, outer):
        return Net(
            lambda net, x: net.norm(torch.cat([net.conv(x), functional.max_pool2d(x, 2)], 1)).relu(),
            conv=nn.Conv2d(inner, outer - inner, 3, 2, 1),
            norm=nn.BatchNorm2d(outer),
        )

    def factored(width, rate):
        kernels = ((3, 1), 1), ((1, 3), 1), ((3, 1), rate), ((1, 3), rate)
        return residual(*(conv(2, width, width, kernel, dilation=each) for kernel, each in kernels))

    down = halve(3, 16), halve(16, 64), factored(64, 1), factored(64, 1), halve(64, 128)
    up = nn.ConvTranspose2d(128, 64, 3, 2, 1, 1), factored(64, 1), nn.ConvTranspose2d(64, 20, 2, 2)
    return nn.Sequential(*down, *(factored(128, rate) for rate in (2, 4, 8)), *up), torch.randn(
        1, 3, 128, 256
    )


def fcn():
    return _segmenter(models.segmentation.fcn_resnet50), torch.randn(1, 3, 96, 96)


def lraspp():
    return _segmenter(models.segmentation.lraspp_mobilenet_v3_large), torch.randn(1, 3, 384, 384)


def segformer():
    net = hugging_face("SegformerForSemanticSegmentation", "SegformerConfig", "pixel_values", num_labels=19)
    return net, torch.randn(1, 3, 256, 256)


def _unet(rank, widths, block, pool):
    pairs = list(pairwise(widths))
    down = [nn.Sequential(block(a, b), block(b, b)) for a, b in pairs]
    grow = getattr(nn, f"ConvTranspose{rank}d")
    up = [(grow(b, a, 2, 2), nn.Sequential(block(b, a), block(a, a))) for a, b in pairs[:0:-1]]
    return unet(down, up, getattr(nn, f"Conv{rank}d")(widths[1], 2, 1), lambda x: pool(x, 2))


def unet2d():
    net = _unet(2, (3, 32, 64, 128, 256), lambda a, b: conv(2, a, b, 3), functional.max_pool2d)
    return net, torch.randn(1, 3, 128, 128)


def unet3d():
    def block(inner, outer):
        return nn.Sequential(nn.Conv3d(inner, outer, 3, padding=1), nn.InstanceNorm3d(outer), nn.LeakyReLU())

    return _unet(3, (1, 16, 32, 64), block, functional.max_pool3d), torch.randn(1, 1, 32, 32, 32)


def _normed(inner, outer):
    return nn.Sequential(nn.GroupNorm(32, inner), nn.SiLU(), nn.Conv2d(inner, outer, 3, padding=1))


def _self_attention(width):
    def forward(net, x):
        flat = x.flatten(2).transpose(1, 2)
        return net.heads(flat, flat, flat, need_weights=False)[0].transpose(1, 2).reshape(x.shape)

    heads = nn.MultiheadAttention(width, 4, batch_first=True)
    return residual(nn.GroupNorm(32, width), Net(forward, heads=heads))


def dcgan():
    layers = [nn.ConvTranspose2d(100, 512, 4)]
    for inner, outer in ((512, 256), (256, 128), (128, 64), (64, 3)):
        layers += nn.BatchNorm2d(inner), nn.ReLU(), nn.ConvTranspose2d(inner, outer, 4, 2, 1)
    return nn.Sequential(*layers, nn.Tanh()), torch.randn(4, 100, 1, 1)


def diffusion_unet():
    def block(inner, outer):
        attend = [_self_attention(outer)] * (outer > 64)
        return nn.Sequential(
            _normed(inner, outer), residual(_normed(outer, outer), _normed(outer, outer)), *attend
        )

    down = [nn.Sequential(nn.Conv2d(3, 64, 3, padding=1), block(64, 64)), block(64, 128), block(128, 192)]
    up = [(nn.Upsample(scale_factor=2), block(*widths)) for widths in ((320, 128), (192, 64))]
    return unet(down, up, _normed(64, 3), lambda x: functional.avg_pool2d(x, 2)), torch.randn(1, 3, 32, 32)


def edsr():
    def plain(inner=64, outer=64):
        return nn.Conv2d(inner, outer, 3, padding=1)

    body = residual(*(residual(plain(), nn.ReLU(), plain()) for _ in range(6)))
    return nn.Sequential(plain(3), body, plain(64, 256), nn.PixelShuffle(2), plain(64, 3)), torch.randn(
        1, 3, 64, 64
    )


def fsrcnn():
    shapes = (1, 56, 5), (56, 12, 1), *[(12, 12, 3)] * 4, (12, 56, 1)
    layers = (part for a, b, k in shapes for part in (nn.Conv2d(a, b, k, padding=k // 2), nn.PReLU(b)))
    return nn.Sequential(*layers, nn.ConvTranspose2d(56, 1, 9, 3, 4, 2)), torch.randn(1, 1, 128, 128)


def pix2pix():
    def halve(inner, outer):
        return nn.Sequential(nn.Conv2d(inner, outer, 4, 2, 1), nn.BatchNorm2d(outer), nn.LeakyReLU(0.2))

    down = [halve(*widths) for widths in ((3, 64), (64, 128), (128, 256), (256, 512), (512, 512))]
    grown = (512, 512), (1024, 256), (512, 128), (256, 64)
    up = [(nn.Sequential(nn.ConvTranspose2d(a, b, 4, 2, 1), nn.BatchNorm2d(b)), nn.ReLU()) for a, b in grown]
    head = nn.Sequential(nn.ConvTranspose2d(128, 3, 4, 2, 1), nn.Tanh())
    return unet(down, up, head, lambda x: x), torch.randn(1, 3, 128, 128)


def style_transfer():
    def layer(inner, outer, kernel=3, stride=1):
        padded = nn.ReflectionPad2d(kernel // 2), nn.Conv2d(inner, outer, kernel, stride)
        return nn.Sequential(*padded, nn.InstanceNorm2d(outer, affine=True), nn.ReLU())

    down = layer(3, 32, 9), layer(32, 64, 3, 2), layer(64, 128, 3, 2)
    middle = (residual(layer(128, 128), layer(128, 128)) for _ in range(3))
    up = nn.Upsample(scale_factor=2), layer(128, 64), nn.Upsample(scale_factor=2), layer(64, 32)
    return nn.Sequential(*down, *middle, *up, layer(32, 3, 9)), torch.randn(1, 3, 112, 112)


def vae_decoder():
    layers = [nn.Conv2d(4, 128, 3, padding=1), _self_attention(128)]
    for inner, outer in ((128, 128), (128, 64), (64, 32)):
        layers += residual(_normed(inner, inner), _normed(inner, inner)), nn.Upsample(scale_factor=2)
        layers.append(nn.Conv2d(inner, outer, 3, padding=1))
    return nn.Sequential(*layers, _normed(32, 3)), torch.randn(1, 4, 16, 16)


VIDEO = conv_lstm, r2plus1d, r3d, s3d, temporal_shift, video_mae, x3d
SEGMENTATION = deeplab, erfnet, fcn, lraspp, segformer, unet2d, unet3d
GENERATIVE = dcgan, diffusion_unet, edsr, fsrcnn, pix2pix, style_transfer, vae_decoder
