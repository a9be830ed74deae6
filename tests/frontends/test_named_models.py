import json
import sys

import pytest

import costmodel
from costmodel.cli import main
from costmodel.common.errors import CostModelError, FileError, GraphError
from tests.builders import ROUND

LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 128, "hidden_size": 32}
LLAMA |= {"intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
VISION = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}


@pytest.fixture
def folder(tmp_path):
    pytest.importorskip("transformers")

    def with_config(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return f"hf:{tmp_path}"

    return with_config


@pytest.mark.parametrize(
    ("source", "package"),
    [("timm:resnet18", "timm"), ("torchvision:resnet18", "torchvision.models"), ("hf:.", "transformers")],
)
def test_a_missing_package_gets_its_install_command(monkeypatch, source, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(CostModelError, match=r"pip install.*models"):
        costmodel.estimate(source, ROUND)


def test_a_mistyped_library_gets_a_suggestion():
    with pytest.raises(FileError, match="'timm'"):
        costmodel.load("tim:resnet18")


@pytest.mark.parametrize("library", ["timm", "torchvision"])
def test_resnet_18_by_name(library, capsys):
    pytest.importorskip(library)
    name, macs = f"{library}:resnet18", 1_814_073_344
    assert costmodel.estimate(name, ROUND, batch=3).macs == 3 * macs
    larger = costmodel.estimate(name, ROUND, shapes={"input": (1, 3, 448, 448)})
    assert larger.macs == 4 * macs - 3 * 512_000
    assert main(["estimate", name, "-d", "l4"]) == 0 and name in capsys.readouterr().out
    with pytest.raises(GraphError, match="'resnet18'"):
        costmodel.load(f"{library}:resnt18")


def test_a_vision_transformer_is_built_for_its_image():
    pytest.importorskip("timm")
    small, large = (
        costmodel.estimate("timm:test_vit", ROUND, shapes={"input": (1, 3, side, side)})
        for side in (160, 320)
    )
    assert large.parameters - small.parameters == (400 - 100) * 64


def test_a_decoder_from_its_folder_at_any_length(folder, tmp_path):
    name = folder(LLAMA)
    saved = costmodel.save_graph(name, tmp_path / "llama.onnx")
    for source, tokens in ((name, 16), (name, 40), (saved, 40)):
        macs = tokens * (2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 64 + 32 * 128) + 2 * tokens * tokens * 32
        assert costmodel.estimate(source, ROUND, batch=2, dims={"seq": tokens}).macs == pytest.approx(
            2 * macs, 0.01
        )


def test_a_tower_that_does_not_run_is_named_and_takes_memory(folder):
    vision = {"model_type": "clip_vision_model", **VISION}
    config = {"model_type": "llava", "text_config": LLAMA, "vision_config": vision}
    est = costmodel.estimate(folder(config | {"architectures": ["LlavaForConditionalGeneration"]}), ROUND)
    assert "without pixel_values" in est.notes[0]
    assert est.parameters > costmodel.estimate(folder(LLAMA), ROUND).parameters + 32 * 3 * 32 * 32


def test_no_code_of_a_repository_runs(folder, tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    name = folder({"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}})
    with pytest.raises(GraphError, match="never run"):
        costmodel.load(name)
    assert not (tmp_path / "ran").exists()


def test_a_mistyped_folder_is_no_download(folder, tmp_path):
    with pytest.raises(FileError, match="There is no folder"):
        costmodel.load(f"hf:{tmp_path}/absent")


def test_a_length_may_have_axes_behind_it(folder):
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "conv_channels": 16, "vocab_size": 32}
    name = folder({"model_type": "speech_to_text", **sizes})
    est = costmodel.estimate(name, ROUND, batch=2, dims={"frames": 64, "decoder_seq": 8})
    assert est.tensors.loc["input_features", "shape"] == (2, 64, 80)


def test_a_detector_at_a_huge_batch_is_refused_before_it_is_traced():
    pytest.importorskip("torchvision")
    with pytest.raises(CostModelError, match="image by image"):
        costmodel.estimate("torchvision:ssdlite320_mobilenet_v3_large", ROUND, batch=1000)
