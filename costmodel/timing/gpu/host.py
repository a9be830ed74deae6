"""The host's part: the time to enter a model, and to issue each kernel."""

from costmodel.ir.work import Kind, Work
from costmodel.runtimes import gpu_traits as traits

#: The terms, in microseconds, that `host_slowness` multiplies.
HOST_TERMS = (
    "call_overhead_us",
    "compiled_call_us",
    "view_issue_us",
    "issue_us",
    "norm_issue_us",
    "matmul_issue_us",
    "linear_issue_us",
    "conv_issue_us",
)
#: Host time to issue a kernel, over eager PyTorch's. Only the first and the last rest on measurements.
_ISSUE_SHARES = {"pytorch": 1.0, "pytorch-compile": 0.8, "onnxruntime": 0.5, "tensorrt": 0.0}


def call_terms(runtime: str) -> dict[str, float]:
    """How often each term is paid once a run."""
    compiled = {"compiled_call_us": 1.0} if runtime == "pytorch-compile" else {}
    return {"call_overhead_us": 1.0, **compiled} if _ISSUE_SHARES[runtime] else {}


def issue_terms(runtime: str, work: Work) -> dict[str, float]:
    """How often each term is paid to issue `work`."""
    if work.kind is Kind.VIEW:
        return {"view_issue_us": 1.0} if runtime == "pytorch" else {}
    return {_eager_term(work): _ISSUE_SHARES[runtime]}


def _eager_term(work: Work) -> str:
    if work.kind is Kind.CONV:
        return "conv_issue_us"
    if work.gemms:
        return "linear_issue_us" if traits.BIAS in work.traits or work.attention else "matmul_issue_us"
    is_norm = work.kind is Kind.NORM or traits.BATCH_NORM in work.traits
    return "norm_issue_us" if is_norm and traits.GENERATED not in work.traits else "issue_us"
