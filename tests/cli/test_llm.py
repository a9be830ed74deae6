import json

import pandas as pd
import pytest

from costmodel.cli import main
from tests.zoo.decoders import PUBLISHED

MODEL = [str(PUBLISHED["qwen3-8b"]), "-d", "l40s"]


def test_a_batch_on_two_cards(capsys):
    flags = "--tp 2 --quantization fp8 --kv-dtype float8 --runtime sglang --price 2 --json"
    assert main(["llm", *MODEL, *flags.split()]) == 0
    data = json.loads(capsys.readouterr().out)
    assert [data[key] for key in ("parallel", "quantization", "runtime")] == [{"tp": 2}, "fp8", "sglang"]
    assert data["kv_cache_bytes_per_token"] == 36 * 2 * 4 * 128 and data["cost_per_million_tokens"] > 0


def test_ranks_in_two_nodes_wait_for_the_network(capsys):
    def first_token_s(*flags):
        assert main(["llm", *MODEL, "--tp", "2", "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)["time_to_first_token_s"]

    assert first_token_s("--per-node", "1", "--network-gb-s", "1") > 2 * first_token_s()


def test_written_requests_can_be_replayed(tmp_path, capsys):
    log, command = str(tmp_path / "requests.csv"), ["serving", "simulate-llm", *MODEL]
    assert (
        main([*command, "--rate", "2", "--requests", "20", "--prompt", "50,90", "--write-requests", log]) == 0
    )
    assert "20 requests" in capsys.readouterr().out
    assert main([*command, "--replay", log, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["latency_s"] == pytest.approx(
        pd.read_csv(log).latency_s.mean()
    )


def test_a_plan_that_finds_nothing_exits_1(capsys):
    goal = "--rate 1 --ttft-s 0.001 --time-per-token-s 1 --quantization none"
    assert main(["serving", "plan-llm", *MODEL, *goal.split()]) == 1
    assert "a lone request's first token" in capsys.readouterr().out


def test_a_plan_for_one_layout_prints_its_command_and_frontier(capsys):
    goal = "--rate 1 --ttft-s 1 --time-per-token-s 1 --generate 2 --quantization none --tp 2 --frontier"
    assert main(["serving", "plan-llm", *MODEL, *goal.split()]) == 0
    out = capsys.readouterr().out
    assert "--tensor-parallel-size 2" in out and "tokens/s a user" in out


def test_a_thousand_with_a_comma_is_not_two_lengths(capsys):
    assert main(["serving", "simulate-llm", *MODEL, "--rate", "1", "--prompt", "1,024"]) == 2
    assert "comma" in capsys.readouterr().err
