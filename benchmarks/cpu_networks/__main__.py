import argparse
import warnings
from pathlib import Path

import torch

from benchmarks.cpu_networks import images, sequences

FAMILIES = {
    "speech": sequences.SPEECH,
    "text": sequences.TEXT,
    "ranking": sequences.RANKING,
    "video": images.VIDEO,
    "segmentation": images.SEGMENTATION,
    "generative": images.GENERATIVE,
}


def export(build, path):
    """Files in use come from both of PyTorch's exporters. Only the newer one takes transformers' models."""
    torch.manual_seed(0)
    module, *inputs = build()
    # Exporters drop a bias of zeros and share equal tensors, which a trained network does not have.
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.is_floating_point() and tensor.dim() == 1:
            tensor.data += 0.01 * torch.rand_like(tensor)
    newer = any(type(part).__module__.startswith("transformers") for part in module.modules())
    options = {"dynamo": newer, "opset_version": 18 if newer else 17, "external_data": False}
    torch.onnx.export(module.eval(), tuple(inputs), path, verbose=False, **options)


def main():
    parser = argparse.ArgumentParser(description="Write the networks that are not yet in a folder.")
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    for family, builders in FAMILIES.items():
        for build in builders:
            if not (path := folder / f"{family}.{build.__name__}.onnx").exists():
                export(build, path)
                print(path)


if __name__ == "__main__":
    main()
