"""Models of timm, torchvision and transformers by name, built without weights, with example inputs."""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from textwrap import shorten
from typing import Any, NamedTuple

from costmodel.common.cache import collector_paused
from costmodel.common.errors import CostModelError, FileError, GraphError, OptionError, suggest
from costmodel.common.extras import require
from costmodel.frontends.pytorch.example_inputs import (
    DETECTOR_SIDE,
    IMAGE_SIDE,
    Example,
    transformers_examples,
    transformers_notes,
)
from costmodel.ir.tensor import Shape

#: Default sizes of a video and of a pair of frames.
_FRAMES, _FLOW_IMAGE = 16, (520, 960)


class Built(NamedTuple):
    module: Any
    #: By the name of the graph's input.
    examples: dict[str, Example]
    by_keyword: bool = False
    notes: tuple[str, ...] = ()
    #: Known beforehand, which saves the traces that would show it.
    loops_over_batch: bool = False


def build(library: str, name: str, shapes: Mapping[str, Shape]) -> Built:
    """`shapes` are the inputs' that were asked for, on which a model's own structure may depend."""
    try:
        return {"timm": _timm, "torchvision": _torchvision, "hf": _transformers}[library](name, shapes)
    except CostModelError:
        raise
    except Exception as error:  # A library's constructor may raise anything.
        cause = f"{type(error).__name__}: {shorten(str(error), 300, placeholder=' ...')}"
        raise GraphError(f"Cannot build {library}:{name} ({cause}).") from error


def _built(torch: Any, construct: Callable[[], Any]) -> Any:
    try:
        with _without_weights(torch):
            return construct()
    except (
        RuntimeError
    ):  # the constructor mixes its parameters with its buffers, or one is too large to reserve
        with torch.device("meta"), _without_weights(torch):
            return construct()


@contextmanager
def _without_weights(torch: Any) -> Iterator[None]:
    """Each parameter moves to the meta device as it is made, before anything is written to it.

    Buffers keep their values, on which a constructor or the forward pass may depend.
    """

    def on_meta(module: Any, name: str, parameter: Any) -> Any:
        return (
            None if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)
        )

    class Uninitialised(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            target, name = (
                args[0] if args else (kwargs or {}).get("tensor"),
                getattr(function, "__name__", ""),
            )
            if name.endswith("_") and name.startswith(_INITIALISERS) and getattr(target, "is_meta", False):
                return target
            return function(*args, **(kwargs or {}))

    hook = torch.nn.modules.module.register_module_parameter_registration_hook(on_meta)
    with hook, collector_paused(), torch.random.fork_rng(devices=[]), Uninitialised():
        yield


#: On the meta device these do nothing, slowly.
_INITIALISERS = (
    "uniform",
    "normal",
    "kaiming",
    "constant",
    "erfinv",
    "mul",
    "add",
    "div",
    "clamp",
    "fill",
    "zero",
)


def _image_shape(shapes: Mapping[str, Shape], usual: Shape) -> Shape:
    given = shapes.get("input", usual)
    if len(given) != len(usual):
        raise OptionError(f"shapes: 'input' has the form {usual}, not {given}.")
    return given


def _timm(name: str, shapes: Mapping[str, Shape]) -> Built:
    timm, torch = require("timm", "models"), require("torch", "torch")
    architecture, _, tag = name.partition(".")
    if ":" in name or not timm.is_model(architecture):
        raise GraphError(f"timm has no model {name!r}. {suggest(architecture, timm.list_models())}")
    if tag and name not in (tagged := timm.list_pretrained(f"{architecture}.*")):
        raise GraphError(f"timm has no model {name!r}. {suggest(name, [architecture, *tagged])}")
    config = timm.models.get_pretrained_cfg(name)
    usual = (1, *(config.input_size if config else (3, IMAGE_SIDE, IMAGE_SIDE)))
    shape = _image_shape(shapes, usual)
    changes: dict[str, Any] = {"in_chans": shape[1]} if shape[1] != usual[1] else {}
    if shape[2:] != usual[2:] and config and config.fixed_input_size:
        changes["img_size"] = shape[2] if shape[2] == shape[3] else shape[2:]
    module = _built(torch, lambda: timm.create_model(name, pretrained=False, **changes))
    if "input" not in shapes:  # a renamed model has its config only now
        shape = (1, *module.pretrained_cfg.get("input_size", shape[1:]))
    return Built(module, {"input": Example(torch.float32, shape)})


def _torchvision(name: str, shapes: Mapping[str, Shape]) -> Built:
    models, torch = require("torchvision.models", "models"), require("torch", "torch")
    known = [each for each in models.list_models() if not each.startswith("quantized_")]
    if name not in known:
        raise GraphError(f"torchvision has no model {name!r} to trace. {suggest(name, known)}")
    builder = models.get_model_builder(name)
    task = builder.__module__.split(".")[2]
    shape = _image_shape(shapes, _usual_input(task, models.get_model_weights(name).DEFAULT.transforms()))
    options: dict[str, Any] = {"weights": None}
    if "weights_backbone" in inspect.signature(builder).parameters:
        options["weights_backbone"] = None
    if task in ("googlenet", "inception"):
        options |= {"init_weights": False, "aux_logits": False}
    elif task == "vision_transformer":
        options["image_size"] = shape[-1]
    elif task == "detection" and "input" in shapes and not name.startswith("ssd"):
        options |= {"min_size": min(shape[2:]), "max_size": max(shape[2:])}
    module = _built(torch, lambda: builder(**options))
    names = ("input", "next_input") if task == "optical_flow" else ("input",)
    return Built(
        module, dict.fromkeys(names, Example(torch.float32, shape)), loops_over_batch=task == "detection"
    )


def _usual_input(task: str, preprocessing: Any) -> Shape:
    """As its published weights were evaluated."""
    if task == "optical_flow":
        return (1, 3, *_FLOW_IMAGE)
    side = (
        getattr(preprocessing, "crop_size", None) or getattr(preprocessing, "resize_size", [DETECTOR_SIDE])
    )[0]
    return (1, 3, _FRAMES, side, side) if task == "video" else (1, 3, side, side)


def _transformers(name: str, shapes: Mapping[str, Shape]) -> Built:
    transformers, torch = require("transformers", "models"), require("torch", "torch")
    config = _config(transformers, name)
    named = config.architectures or ()
    classes = [getattr(transformers, each, None) for each in named]
    models: list[Any] = [
        each for each in classes if isinstance(each, type) and issubclass(each, transformers.PreTrainedModel)
    ]
    if models:
        make = models[0]._from_config
    elif named and hasattr(config, "auto_map"):
        raise _needs_own_code(name)
    else:
        is_causal = any("LMHead" in each or "CausalLM" in each for each in named)
        auto = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
        make = partial(auto.from_config, trust_remote_code=False)
    module = _built(torch, lambda: make(config))
    examples = transformers_examples(torch, module, name)
    return Built(module, examples, by_keyword=True, notes=transformers_notes(module, examples))


def _needs_own_code(name: str) -> GraphError:
    return GraphError(
        f"hf:{name} needs code from its repository, which is never run. "
        "Build the module yourself, and give it to from_torch."
    )


def _config(transformers: Any, name: str) -> Any:
    """Only the config is read, or downloaded."""
    path = os.path.expanduser(name)
    is_path = (
        name.startswith((".", "/", "~")) or name.count("/") > 1 or name.endswith(".json") or "\\" in name
    )
    if os.path.isdir(path) and not os.path.isfile(os.path.join(path, "config.json")):
        raise FileError(f"There is no config.json in {path}.")
    if not os.path.exists(path) and (is_path or not name or os.path.isdir(os.path.dirname(path))):
        raise FileError(f"There is no folder {path!r}. Give a model's folder, or its name on Hugging Face.")
    try:
        data, _ = transformers.PretrainedConfig.get_config_dict(path)
    except OSError as error:
        cause = shorten(str(error), 300, placeholder=" ...")
        raise FileError(f"Cannot read the config of hf:{name}: {cause}") from error
    kind = data.get("model_type")
    if kind not in transformers.CONFIG_MAPPING:
        if "auto_map" in data:
            raise _needs_own_code(name)
        known = suggest(kind, transformers.CONFIG_MAPPING.keys())
        raise GraphError(f"hf:{name}: this version of transformers has no model_type {kind!r}. {known}")
    if data.get("quantization_config"):
        raise GraphError(
            f"hf:{name} is a quantised checkpoint, whose layers exist only once it is loaded. "
            "Use estimate_llm (`costmodel llm`), or the model that it was made from with weight_dtype=."
        )
    # A config may name kernels to fetch from the hub, or another repository to take its backbone from.
    for part in _nested(data):
        for key in [key for key in part if key.endswith("_implementation") and part[key] != "eager"]:
            del part[key]
        if part.get("use_pretrained_backbone"):
            part["use_pretrained_backbone"] = False
    return transformers.CONFIG_MAPPING[kind].from_dict(data)


def _nested(data: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield data
    for value in list(data.values()):
        if isinstance(value, dict):
            yield from _nested(value)
