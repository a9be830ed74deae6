import os

import pytest

import costmodel
from costmodel import serving
from costmodel.common.errors import LimitError
from costmodel.common.files import read_text

READERS = {
    "model": costmodel.load,
    "spec": costmodel.device,
    "llm config": lambda path: costmodel.estimate_llm(path, "l4"),
    "requests": serving.Replay,
    "report": costmodel.read_report,
    "triton config": serving.read_config,
    "profile": costmodel.read_profile,
}


@pytest.mark.parametrize("kind", READERS)
def test_a_huge_file_is_refused_unread(kind, tmp_path):
    path = tmp_path / "model.safetensors"
    with path.open("wb") as file:
        file.truncate(16 << 30)
    with pytest.raises(LimitError, match="iB"):
        READERS[kind](path)


@pytest.mark.skipif(not os.path.exists("/dev/zero"), reason="needs an endless file")
def test_an_endless_file_is_refused_at_the_limit():
    with pytest.raises(LimitError, match="limit of 1 MiB"):
        read_text("/dev/zero", 1 << 20)
