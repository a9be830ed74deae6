"""Limits on graphs and files, each far above real use. docs/graphs.md lists them."""

#: After inlining functions and counting every branch.
MAX_NODES = 5_000_000
#: Subgraphs and function calls inside one another.
MAX_NESTING = 64
#: Larger constants are folded by shape alone: their elements are never computed.
MAX_VALUE_ELEMENTS = 65_536
#: Outputs of one node, and members of one sequence.
MAX_OUTPUTS = 65_536
MAX_RANK = 64
#: ONNX stores a dimension in 64 bits. Element and MAC counts are Python ints and may be larger.
MAX_DIMENSION = 2**63 - 1
#: Runs of one node, over all the loops around it. It is also the most trips that ONNX can give one loop.
MAX_REPEATS = 2**63 - 1
#: Graphs x devices x settings in one sweep.
MAX_SWEEP_POINTS = 1_000_000
#: In one run of a graph that `measure` is given: hours on a CPU.
MAX_MEASURED_FLOPS = 10**15
#: Nodes executed in one such run, every trip of a loop counted. onnxruntime's profiler stops at a million.
MAX_MEASURED_NODES = 400_000
#: The text of another tool's profile, once unpacked.
MAX_PROFILE_BYTES = 2 << 30
#: Threads of one measured session.
MAX_MEASURED_THREADS = 1024
#: A spec, a config or any other text that has no limit of its own.
MAX_TEXT_BYTES = 64 << 20
#: A CSV table or a saved report.
MAX_TABLE_BYTES = 2 << 30
#: An ONNX file, which protobuf cannot make any larger.
MAX_MODEL_BYTES = 2 << 30
#: In one cluster.
MAX_DEVICES = 2**20
