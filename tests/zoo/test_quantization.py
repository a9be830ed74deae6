import json

import pytest

import costmodel
from tests.zoo.decoders import SMALL

CONFIG = SMALL["llama"] | {"hidden_size": 1024, "intermediate_size": 4096}
ATTENTION, MLP = 4 * 2 * 1024 * (1024 + 256), 4 * 3 * 1024 * 4096
#: The embeddings, the output layer and the norms, in 16 bits.
REST_BYTES = 2 * (2 * 1024 * 1024 + 9 * 1024)
INT4 = 0.5 + 2 / 128


def groups(bits, kind, group_size=None, ignore=("lm_head",), **more):
    weights = {"num_bits": bits, "type": kind, "group_size": group_size}
    scheme = {"group_0": {"weights": weights, "input_activations": more.pop("activations", None)}}
    return {"quant_method": "compressed-tensors", "ignore": list(ignore), "config_groups": scheme, **more}


def estimate(stored=None, device="l4", **options):
    return costmodel.estimate_llm(
        CONFIG | {"quantization_config": stored}, device, prompt=8, generate=8, **options
    )


def holds(llm, attention, mlp):
    """So many bytes for each weight of those parts."""
    return llm.weight_bytes == pytest.approx(ATTENTION * attention + MLP * mlp + REST_BYTES, rel=0.003)


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("none", 2),
        ("fp8", 1),
        ("int8", 1),
        ("nvfp4", 0.5 + 1 / 16),
        ("mxfp4", 0.5 + 1 / 32),
        ("int8-weights", 1 + 2 / 128),
        ("int4-weights", INT4),
    ],
)
def test_a_named_quantization_holds_its_weights_and_scales(name, size):
    assert holds(estimate(quantization=name), size, size)


@pytest.mark.parametrize(
    ("stored", "name", "size"),
    [
        (groups(4, "int", 128), "int4-weights", INT4),
        (groups(8, "float"), "fp8-weights", 1),
        (groups(8, "float", activations={"num_bits": 8}), "fp8", 1),
        ({"quant_algo": "NVFP4"}, "nvfp4", 0.5 + 1 / 16),
        ({"quant_method": "awq", "bits": 4, "group_size": 64}, "int4-weights", 0.5 + 2 / 64),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "int8-weights", 1),
    ],
)
def test_the_config_says_how_the_weights_are_stored(stored, name, size):
    llm = estimate(stored)
    assert llm.quantization == name and holds(llm, size, size)


@pytest.mark.parametrize(
    ("name", "content", "size"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}}, 1),
        ("quantize_config.json", {"bits": 4, "group_size": 128}, INT4),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 128}, INT4),
    ],
)
def test_so_does_a_file_beside_it(tmp_path, name, content, size):
    for file, data in {"config.json": CONFIG, name: content}.items():
        (tmp_path / file).write_text(json.dumps(data))
    assert holds(costmodel.estimate_llm(tmp_path, "l4"), size, size)
    assert holds(costmodel.estimate_llm(tmp_path, "l4", quantization="none"), 2, 2)


@pytest.mark.parametrize("spared", ["self_attn", "re:.*self_attn.*", "model.layers.*.self_attn"])
def test_modules_that_the_checkpoint_spares_stay_in_16_bits(spared):
    assert holds(estimate(groups(8, "float", ignore=["lm_head", spared])), 2, 1)


def test_one_spared_layer_does_not_stand_for_the_others():
    assert holds(estimate(groups(8, "float", ignore=["lm_head", "model.layers.2.mlp"])), 1, 1.25)


@pytest.mark.parametrize("scheme", ["FP8", {"num_bits": 8, "type": "float"}])
def test_the_checkpoint_may_quantise_its_cache(scheme):
    stored = {"quant_algo": "FP8", "kv_cache_scheme": scheme}
    assert (estimate(stored).kv_dtype, estimate(stored).kv_cache_bytes_per_token) == ("float8", 4 * 2 * 256)
    assert estimate(stored, kv_dtype="float16").kv_cache_bytes_per_token == 4 * 2 * 256 * 2


def test_a_quantization_is_short_for_two_types():
    for name, spelt in {"fp8": {"dtype": "float8"}, "int4-weights": {"weight_dtype": "int4"}}.items():
        assert estimate(quantization=name) == estimate(**spelt) == estimate(quantization=name, **spelt)


def test_a_card_without_the_arithmetic_widens_the_weights():
    llm = estimate(device="a100-sxm4-80gb", quantization="fp8")
    assert (
        holds(llm, 1, 1) and any("no fp8 arithmetic" in note for note in llm.notes) and llm.interval_s is None
    )


@pytest.mark.parametrize(
    ("stored", "options", "cause"),
    [
        ({"quant_method": "aqlm"}, {}, "unknown method 'aqlm'.*Give quantization"),
        ({"bits": 3}, {}, "3 bits"),
        (groups(8, "int", ignore=["re:("]), {}, "no regular expression"),
        (None, {"quantization": "int3"}, "int3"),
        (None, {"kv_dtype": "int2"}, "int2"),
        (None, {"quantization": "fp8", "weight_dtype": "int4"}, "contradicts"),
        (None, {"quantization": "fp8", "dtype": "int8"}, "contradicts"),
        (None, {"quantization": "fp8", "weight_bits": 4}, "contradicts"),
    ],
)
def test_what_cannot_be_priced_is_refused(stored, options, cause):
    with pytest.raises(costmodel.CostModelError, match=cause):
        estimate(stored, **options)
