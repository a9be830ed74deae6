"""An accelerator: products tiled onto multiply-add arrays, vector work beside them, and a cost to launch."""

from collections.abc import Iterator
from math import inf

from costmodel.common.rounding import ceil_div
from costmodel.hardware.spec import Device
from costmodel.ir.work import Gemm, Trait, Work
from costmodel.timing.model import Evidence, Timing
from costmodel.timing.roofline import AT_PEAKS, bound_of

#: A tile's rows are cut into any number of parts up to this, and beyond it into powers of two.
_EVERY_CUT_UP_TO = 32
#: Datasheets round their peaks.
_SAME_RATE = 1.05


def array_cycles(product: Gemm, array: tuple[int, int], arrays: int, holds_outputs: bool) -> int:
    """A tile takes the whole array, however few of its rows and columns it fills.

    Operands enter skewed by a cycle a row and a column, which is the fill and the drain. Weights are shifted
    in first, a row a cycle. Nothing of one tile overlaps the next.
    """
    (rows, columns), (m, n, k) = array, product[:3]
    if not product.macs:
        return 0
    skew = rows + columns - 2
    tiles = product.batch * ceil_div(m if holds_outputs else k, rows) * ceil_div(n, columns)
    if holds_outputs:
        return product.steps * ceil_div(tiles, arrays) * (k + skew)
    # Arrays that would stand idle take a copy of a tile's weights and a part of its rows.
    return product.steps * min(
        ceil_div(tiles * parts, arrays) * (rows + ceil_div(m, parts) + skew) for parts in _cuts(arrays)
    )


def _cuts(arrays: int) -> Iterator[int]:
    """More arrays only add choices, so they are never slower."""
    yield from range(1, min(arrays, _EVERY_CUT_UP_TO) + 1)
    yield from (2**power for power in range(_EVERY_CUT_UP_TO.bit_length(), arrays.bit_length()))


class AcceleratorModel:
    """On a spec with none of an accelerator's own keys, each kernel has its time on the roofline."""

    run_overhead_s = 0.0

    def __init__(self, device: Device) -> None:
        self._device = device
        self._launch_s = (device.launch_us or 0.0) * 1e-6
        self.notes = tuple(_notes(device))

    def interval(self, evidence: Evidence) -> None:
        return None

    def time(self, work: Work) -> Timing:
        device, on_matrix_units = self._device, work.matrix_flops
        matrix = device.peak(work.dtype, matrix=True)
        matrix_s = self._matrix_s(work, matrix.flops_per_s)
        vector_rate = (device.vector_tflops or 0) * 1e12 or device.peak(work.dtype, matrix=False).flops_per_s
        vector_s = (work.flops - on_matrix_units) / vector_rate
        # A vector unit of its own works on one tile's results while the arrays compute the next.
        apart = device.array or device.vector_tflops
        compute_s = max(matrix_s, vector_s) if apart else matrix_s + vector_s
        memory_s = work.bytes / device.bandwidth_bytes_s
        busy_s = max(compute_s, memory_s) + (1 - device.overlap) * min(compute_s, memory_s)
        launch_s = self._launch_s if work.flops or work.bytes or work.elements else 0.0
        bound = bound_of(compute_s, memory_s, launch_s) if busy_s or launch_s else "none"
        if bound == "memory" and compute_s == memory_s:
            bound = "compute"
        caveats = (matrix.caveat,) if matrix.caveat and on_matrix_units else ()
        return Timing(launch_s + busy_s, compute_s, memory_s, bound, 0.0, caveats)

    def _matrix_s(self, work: Work, peak_flops_per_s: float) -> float:
        """Both limits hold: a multiply-add a cell and cycle, and the peak, which idle cells use up too."""
        device = self._device
        if device.array is None or Trait.OPAQUE in work.traits:
            return work.matrix_flops / min(peak_flops_per_s, (device.array_tflops or inf) * 1e12)
        array, holds_outputs = device.array, device.dataflow == "output-stationary"

        def cycles(arrays: int) -> int:
            return sum(array_cycles(product, array, arrays, holds_outputs) for product in work.gemms)

        at_peak_s = cycles(1) * 2 * array[0] * array[1] / peak_flops_per_s
        return max(at_peak_s, cycles(device.arrays or 1) / (device.clock_mhz or inf) / 1e6)


def _notes(device: Device) -> Iterator[str]:
    if device.array is None:
        yield AT_PEAKS
        if device.arrays or device.dataflow:
            yield f"The spec of {device.name} has no array, so its arrays and dataflow change nothing."
        return
    yield "The arrays' cycles are checked against a simulator, SCALE-Sim, and not against a chip."
    reached, (dtype, listed) = device.array_tflops, max(device.peak_tflops.items(), key=lambda peak: peak[1])
    if reached and max(reached / listed, listed / reached) > _SAME_RATE:
        yield (
            f"The arrays of {device.name} reach {reached:.4g} TFLOPS at its clock, but its highest peak is "
            f"{listed:.4g} ({dtype}). Products run at the lower of the two."
        )
