"""Networks other than image classifiers, at sizes that one core runs in a fraction of a second.

    python -m benchmarks.cpu_networks FOLDER

writes each as FAMILY.NAME.onnx, with random weights. It needs torch, torchvision and transformers.
"""

#: Every third network, in the order of the families and then of the names. The formulas are not developed
#: on these: do not look at their kernels' errors.
KEPT_ASIDE = (
    *("crn_denoiser", "quartznet", "x_vector", "deberta", "llama_short", "text_cnn", "deep_interest"),
    *("neural_filtering", "r2plus1d", "temporal_shift", "deeplab", "lraspp", "unet3d", "edsr"),
    "style_transfer",
)
