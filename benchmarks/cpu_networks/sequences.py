"""Speech, text and ranking networks. Each function returns a module and its inputs."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional

from benchmarks.cpu_networks.layers import Net, conv, hugging_face, mlp, residual, states, step, tokens


def _swapped():
    return step(lambda x: x.transpose(1, 2))


def _encoder(width, heads, layers):
    layer = nn.TransformerEncoderLayer(width, heads, 4 * width, batch_first=True, norm_first=True)
    return nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)


def conformer():
    def half_step():
        layers = nn.LayerNorm(144), nn.Linear(144, 576), nn.SiLU(), nn.Linear(576, 144)
        return residual(*layers, step(lambda x: x / 2))

    def block():
        heads = nn.MultiheadAttention(144, 4, batch_first=True)
        attend = Net(lambda net, x: net.heads(x, x, x, need_weights=False)[0], heads=heads)
        gated = nn.LayerNorm(144), _swapped(), nn.Conv1d(144, 288, 1), nn.GLU(1)
        mixed = conv(1, 144, 144, 31, groups=144, then=nn.SiLU), nn.Conv1d(144, 144, 1), _swapped()
        middle = residual(nn.LayerNorm(144), attend), residual(*gated, *mixed)
        return nn.Sequential(half_step(), *middle, half_step(), nn.LayerNorm(144))

    front = conv(2, 1, 64, 3, 2), conv(2, 64, 64, 3, 2), step(lambda x: x.transpose(1, 2).flatten(2))
    blocks = (block() for _ in range(4))
    return nn.Sequential(*front, nn.Linear(1280, 144), *blocks), torch.randn(1, 1, 400, 80)


def conv_tasnet():
    def block(dilation):
        wide = nn.Conv1d(128, 512, 1), nn.PReLU(), nn.GroupNorm(1, 512)
        spread = nn.Conv1d(512, 512, 3, padding=dilation, dilation=dilation, groups=512)
        return residual(*wide, spread, nn.PReLU(), nn.GroupNorm(1, 512), nn.Conv1d(512, 128, 1))

    blocks = (block(2**level) for level in range(8))
    mask = nn.Sequential(nn.GroupNorm(1, 512), nn.Conv1d(512, 128, 1), *blocks, nn.Conv1d(128, 512, 1))
    masked = Net(lambda net, x: x * net.mask(x).sigmoid(), mask=mask)
    ends = nn.Conv1d(1, 512, 16, 8), nn.ConvTranspose1d(512, 1, 16, 8)
    return nn.Sequential(ends[0], masked, ends[1]), torch.randn(1, 1, 6400)


def crn_denoiser():
    widths = (1, 16, 32, 64, 128)
    pairs = list(pairwise(widths))
    down = [conv(2, a, b, (1, 3), (1, 2), then=nn.ELU) for a, b in pairs]
    up = [nn.Sequential(nn.ConvTranspose2d(b, a, (1, 3), (1, 2), (0, 1)), nn.ELU()) for a, b in pairs[::-1]]
    fold = step(lambda x: x.transpose(1, 2).flatten(2))
    unfold = step(lambda x: x.unflatten(2, (128, 11)).transpose(1, 2))
    middle = states(nn.GRU(1408, 256, 2, batch_first=True)), nn.Linear(256, 1408)
    return nn.Sequential(*down, fold, *middle, unfold, *up), torch.randn(1, 1, 100, 161)


def deep_speech():
    front = conv(2, 1, 32, (41, 11), 2, then=nn.Hardtanh), conv(2, 32, 32, (21, 11), (2, 1), then=nn.Hardtanh)
    layers = step(lambda x: x.flatten(1, 2).permute(2, 0, 1)), states(nn.GRU(640, 512, 3, bidirectional=True))
    return nn.Sequential(*front, *layers, nn.Linear(1024, 29), nn.LogSoftmax(-1)), torch.randn(1, 1, 80, 120)


def hifi_gan():
    def branch(width, kernel):
        def dilated(rate):
            return nn.Conv1d(width, width, kernel, padding=rate * (kernel // 2), dilation=rate)

        units = (residual(nn.LeakyReLU(0.1), dilated(n), nn.LeakyReLU(0.1), dilated(1)) for n in (1, 3, 5))
        return nn.Sequential(*units)

    layers = [nn.Conv1d(80, 128, 7, padding=3)]
    for width, rate in ((64, 8), (32, 8), (16, 2), (8, 2)):
        branches = [branch(width, kernel) for kernel in (3, 7, 11)]
        layers += nn.LeakyReLU(0.1), nn.ConvTranspose1d(2 * width, width, 2 * rate, rate, rate // 2)
        layers.append(Net(lambda net, x: sum(each(x) for each in net.each) / 3, each=branches))
    return nn.Sequential(*layers, nn.Conv1d(8, 1, 7, padding=3), nn.Tanh()), torch.randn(1, 80, 40)


def quartznet():
    def separable(kernel):
        return nn.Conv1d(256, 256, kernel, padding=kernel // 2, groups=256), conv(1, 256, 256, 1)

    blocks = (residual(*separable(kernel), *separable(kernel), *separable(kernel)) for kernel in (33, 39, 51))
    return nn.Sequential(conv(1, 64, 256, 33, 2), *blocks, nn.Conv1d(256, 29, 1)), torch.randn(1, 64, 500)


def wav2vec2():
    net = hugging_face("Wav2Vec2Model", "Wav2Vec2Config", "input_values", num_hidden_layers=2)
    return net, torch.randn(1, 12000)


def whisper():
    sizes = {"encoder_layers": 2, "decoder_layers": 2, "max_source_positions": 300}
    net = hugging_face("WhisperModel", "WhisperConfig", "input_features", "decoder_input_ids", **sizes)
    return net, torch.randn(1, 80, 600), tokens(1, 12)


def x_vector():
    frames = conv(1, 40, 512, 5), conv(1, 512, 512, 3, dilation=2), conv(1, 512, 512, 3, dilation=3)
    pooled = conv(1, 512, 1500, 1), step(lambda x: torch.cat([x.mean(2), x.std(2)], 1))
    return nn.Sequential(*frames, *pooled, mlp(3000, 512, 512)), torch.randn(1, 40, 300)


def bilstm_tagger():
    layers = nn.Embedding(20000, 128), states(nn.LSTM(128, 256, 2, batch_first=True, bidirectional=True))
    return nn.Sequential(*layers, nn.Linear(512, 17)), tokens(4, 48)


def char_cnn():
    pooled = (part for inner in (70, 256) for part in (conv(1, inner, 256, 7), nn.MaxPool1d(3)))
    rest = *(conv(1, 256, 256, 3) for _ in range(4)), nn.MaxPool1d(3), nn.Flatten(), mlp(9472, 512, 14)
    return nn.Sequential(*pooled, *rest), torch.randn(1, 70, 1014)


def deberta():
    sizes = {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536, "vocab_size": 8000}
    relative = {"relative_attention": True, "position_buckets": 256, "pos_att_type": ["p2c", "c2p"]}
    net = hugging_face(
        "DebertaV2Model", "DebertaV2Config", "input_ids", num_hidden_layers=3, **sizes, **relative
    )
    return net, tokens(1, 128)


def gpt2_short():
    sizes = {"n_layer": 2, "n_embd": 384, "n_head": 6}
    return hugging_face("GPT2LMHeadModel", "GPT2Config", "input_ids", **sizes), tokens(1, 16)


def gru_language_model():
    layers = nn.Embedding(10000, 400), states(nn.GRU(400, 400, 2)), nn.Linear(400, 10000)
    return nn.Sequential(*layers), tokens(35, 2)


def llama_short():
    sizes = {
        "hidden_size": 512,
        "intermediate_size": 1408,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
    }
    net = hugging_face("LlamaForCausalLM", "LlamaConfig", "input_ids", num_hidden_layers=2, **sizes)
    return net, tokens(1, 8)


def marian():
    sizes = {"d_model": 512, "encoder_layers": 2, "decoder_layers": 2, "vocab_size": 20000}
    wide = {"encoder_ffn_dim": 2048, "decoder_ffn_dim": 2048, "pad_token_id": 0, "decoder_start_token_id": 0}
    net = hugging_face("MarianMTModel", "MarianConfig", "input_ids", "decoder_input_ids", **sizes, **wide)
    return net, tokens(1, 64), tokens(1, 24)


def mobilebert():
    net = hugging_face("MobileBertModel", "MobileBertConfig", "input_ids", num_hidden_layers=4)
    return net, tokens(1, 128)


def text_cnn():
    def forward(net, words):
        x = net.table(words).unsqueeze(1)
        return net.head(torch.cat([each(x).relu().squeeze(3).amax(2) for each in net.filters], 1))

    filters = [nn.Conv2d(1, 100, (height, 300)) for height in (3, 4, 5)]
    return Net(forward, table=nn.Embedding(20000, 300), filters=filters, head=nn.Linear(300, 2)), tokens(
        8, 64
    )


def _fields(count, width, rows=2000):
    """A table for each categorical field: [batch, count] to [batch, count, width]."""

    def forward(net, ids):
        return torch.stack([table(ids[:, field]) for field, table in enumerate(net.tables)], 1)

    return Net(forward, tables=[nn.Embedding(rows, width) for _ in range(count)])


def deep_cross():
    def forward(net, ids):
        first = x = net.fields(ids).flatten(1)
        for layer in net.cross:
            x = first * layer(x) + x
        return net.head(torch.cat([x, net.deep(first)], 1)).sigmoid()

    parts = {"cross": [nn.Linear(416, 416) for _ in range(3)], "deep": mlp(416, 512, 256)}
    return Net(forward, fields=_fields(26, 16), head=nn.Linear(672, 1), **parts), tokens(128, 26)


def deep_fm():
    def forward(net, ids):
        x = net.factors(ids)
        pairs = (x.sum(1) ** 2 - (x**2).sum(1)).sum(1, keepdim=True) / 2
        return (net.linear(ids).sum(1) + pairs + net.deep(x.flatten(1))).sigmoid()

    tables = {"factors": nn.Embedding(100000, 10), "linear": nn.Embedding(100000, 1)}
    return Net(forward, deep=mlp(390, 200, 200, 1), **tables), tokens(512, 39)


def deep_interest():
    def forward(net, history, item):
        past, offer = net.table(history), net.table(item)
        beside = offer.expand_as(past)
        weights = net.score(torch.cat([past, beside, past - beside, past * beside], 2)).softmax(1)
        return net.head(torch.cat([(weights * past).sum(1), offer[:, 0]], 1))

    score = nn.Sequential(nn.Linear(256, 80), nn.PReLU(), nn.Linear(80, 40), nn.PReLU(), nn.Linear(40, 1))
    net = Net(forward, table=nn.Embedding(50000, 64), score=score, head=mlp(128, 200, 80, 1))
    return net, tokens(64, 50), tokens(64, 1)


def dlrm():
    rows, columns = torch.triu_indices(27, 27, 1)

    def forward(net, dense, ids):
        bottom = net.bottom(dense)
        x = torch.cat([bottom.unsqueeze(1), net.fields(ids)], 1)
        return net.top(torch.cat([bottom, (x @ x.transpose(1, 2))[:, rows, columns]], 1)).sigmoid()

    net = Net(forward, bottom=mlp(13, 512, 256, 64), fields=_fields(26, 64), top=mlp(415, 512, 256, 1))
    return net, torch.randn(256, 13), tokens(256, 26)


def gru4rec():
    last = states(nn.GRU(100, 100, batch_first=True)), step(lambda x: x[:, -1])
    best = nn.Linear(100, 30000), step(lambda x: x.topk(20)[1])
    return nn.Sequential(nn.Embedding(30000, 100), *last, *best), tokens(32, 20)


def neural_filtering():
    def forward(net, ids):
        x = net.narrow(ids)
        return net.head(torch.cat([x[:, 0] * x[:, 1], net.deep(net.wide(ids).flatten(1))], 1)).sigmoid()

    tables = {"narrow": _fields(2, 64, 20000), "wide": _fields(2, 128, 20000)}
    return Net(forward, deep=mlp(256, 256, 128, 64), head=nn.Linear(128, 1), **tables), tokens(1000, 2)


def sasrec():
    last = step(lambda x: functional.normalize(x[:, -1]))
    return nn.Sequential(nn.Embedding(20000, 64), _encoder(64, 2, 2), last, nn.Linear(64, 20000)), tokens(
        16, 50
    )


SPEECH = conformer, conv_tasnet, crn_denoiser, deep_speech, hifi_gan, quartznet, wav2vec2, whisper, x_vector
TEXT = (
    bilstm_tagger,
    char_cnn,
    deberta,
    gpt2_short,
    gru_language_model,
    llama_short,
    marian,
    mobilebert,
    text_cnn,
)
RANKING = deep_cross, deep_fm, deep_interest, dlrm, gru4rec, neural_filtering, sasrec
