"""Weight-free example graphs, so that a first estimate needs no download."""

from costmodel.zoo.bert import bert_base
from costmodel.zoo.language_model import causal_lm, decoder
from costmodel.zoo.vision import mobilenet_v2, resnet50

#: The models that can be given by name wherever a graph is taken.
MODELS = {"resnet50": resnet50, "mobilenet_v2": mobilenet_v2, "bert_base": bert_base}

__all__ = ["MODELS", "bert_base", "causal_lm", "decoder", "mobilenet_v2", "resnet50"]
