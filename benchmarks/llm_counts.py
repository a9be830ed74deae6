"""Parameters and KV bytes a token of each config in DATA/llm_configs, beside transformers' own model."""

import json
import sys
from pathlib import Path

import costmodel
from tests.zoo.decoders import counts_of_transformers


def main():
    paths, equal = sorted(Path(sys.argv[1], "llm_configs").glob("*.json")), 0
    for path in paths:
        llm = costmodel.estimate_llm(path, "h100-sxm", kv_dtype="bfloat16")
        ours, theirs = (
            [llm.parameters, llm.kv_cache_bytes_per_token],
            counts_of_transformers(json.loads(path.read_text())),
        )
        equal += ours == theirs
        print(path.stem, ours, "equal" if ours == theirs else f"but transformers has {theirs}")
    print(f"{equal} of {len(paths)} are equal")


if __name__ == "__main__":
    main()
