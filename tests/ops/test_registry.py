import onnx
import pytest

from costmodel.common.caveats import Reason
from costmodel.ir.work import Kind
from costmodel.ops.control import GENERATION_OPS
from costmodel.ops.fusion import fuse
from costmodel.ops.registry import RULES
from costmodel.ops.rules import SHAPE_RULES, rule
from tests.ops.nodes import data, weight, work

STANDARD = {schema.name for schema in onnx.defs.get_all_schemas_with_history() if not schema.domain}
#: Standard since onnx 1.24, which is above our floor.
STANDARD |= {"DequantizePacked", "Expm1", "GeGLU", "GroupedMatMul", "Log1p", "LogCumSumExp", "Pack", "Unpack"}


def test_every_standard_operator_has_a_rule():
    assert sorted(STANDARD - RULES.keys()) == []


def test_contrib_operators_have_both_rules():
    """A traced node states its results, and a pass gives the steps that it makes theirs."""
    given_results = {op for op in RULES if op.startswith(("aten.", "torchvision.", "costmodel."))}
    assert sorted(RULES.keys() - SHAPE_RULES.keys() - STANDARD - {*GENERATION_OPS} - given_results) == []
    assert sorted(SHAPE_RULES.keys() - RULES.keys()) == []


def test_a_second_rule_for_an_operator_is_refused():
    with pytest.raises(ValueError, match="Conv has two"):
        rule("Conv")(lambda node: None)


def test_an_operator_without_a_rule_is_charged_its_bytes_and_marked():
    unknown = work("acme.Frobnicate", data(10, 10))
    assert (unknown.bytes, unknown.flops) == (800, 0)
    assert [caveat.reason for caveat in unknown.caveats] == [Reason.NO_RULE]
    assert "Frobnicate" in unknown.caveats[0].fix


def test_fused_work_adds_arithmetic_and_pays_memory_at_the_boundary():
    x, w, y = data(8, 16), weight(16, 4), data(8, 4)
    fused = fuse([work("MatMul", x, w), work("Add", y, weight(4)), work("Relu", y)], [x, w, weight(4)], [y])
    assert (fused.kind, fused.macs, fused.flops) == (Kind.GEMM, 512, 1024 + 32 + 32)
    assert (fused.reads, fused.writes, fused.weight_bytes) == ((512, 256, 16), (128,), 272)
