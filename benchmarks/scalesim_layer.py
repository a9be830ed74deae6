"""One convolution through SCALE-Sim. `accelerator_accuracy` runs this in that simulator's own environment.

It takes the case as JSON, and prints the simulator's cycles, its off-chip traffic and its own CPU time.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

from scalesim.scale_sim import scalesim

# CALC: the simulator supplies whatever bandwidth keeps the array fed, so the cycles are compute alone.
CONFIG = """
[general]
run_name = layer
[run_presets]
InterfaceBandwidth = CALC
UseRamulatorTrace = False
[architecture_presets]
ArrayHeight = {rows}
ArrayWidth = {columns}
IfmapSramSzkB = {buffer_kib}
FilterSramSzkB = {buffer_kib}
OfmapSramSzkB = {buffer_kib}
IfmapOffset = 0
FilterOffset = 10000000
OfmapOffset = 20000000
Dataflow = {dataflow}
ReadRequestBuffer = 32
WriteRequestBuffer = 32
[layout]
IfmapCustomLayout = False
FilterCustomLayout = False
IfmapSRAMBankBandwidth = 10
IfmapSRAMBankNum = 10
IfmapSRAMBankPort = 2
FilterSRAMBankBandwidth = 10
FilterSRAMBankNum = 10
FilterSRAMBankPort = 2
[sparsity]
SparsitySupport = False
"""
TOPOLOGY = "header\nlayer,{height},{width},{taps},{taps},{channels},{filters},{stride},\n"


def simulate(case: dict[str, int | str], folder: Path) -> dict[str, float]:
    texts = {"config": CONFIG, "topology": TOPOLOGY, "layout": "header\nlayer" + ",1" * 20 + ",\n"}
    for name, text in texts.items():
        (folder / name).write_text(text.format(**case))
    started_s = time.process_time()
    run = scalesim(save_disk_space=True, verbose=False, **{name: str(folder / name) for name in texts})
    run.run_scale(top_path=str(folder))
    cpu_s = time.process_time() - started_s
    (layer,) = run.runner.single_layer_sim_object_list
    return {
        "cycles": int(layer.total_cycles - layer.stall_cycles),
        "input_bytes": int(layer.ifmap_dram_reads),
        "weight_bytes": int(layer.filter_dram_reads),
        "output_bytes": int(layer.ofmap_dram_writes),
        "cpu_s": cpu_s,
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(simulate(json.loads(sys.argv[1]), Path(scratch))))
