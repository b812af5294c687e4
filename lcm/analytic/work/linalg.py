"""The work of factorisations, solvers and FFTs. Too few were measured to learn from, so a formula times them.

The FLOPs are those of the textbook algorithms (Golub and Van Loan, "Matrix Computations"). A factorisation
also takes its columns one after another, and below some thousands of columns that sets its time.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from lcm.analytic.work.record import LATENCY_US, Work
from lcm.graph import Op
from lcm.graph.kinds import base_name

_BATCHED_UP_TO = 32
"""cuSOLVER's batched eigenvalue and SVD kernels take no larger matrix."""
_IN_SHARED_MEMORY = 8192
"""cuFFT makes one pass over a dimension up to about this long, if its prime factors are small."""
_RADICES = math.factorial(127)
"""A length with a larger prime factor takes Bluestein's algorithm: three FFTs of over twice the length."""


class _Routine(NamedTuple):
    flops: Callable[[int, int, int], float]
    """Of the longer side, the shorter side, and the right-hand sides."""
    column_us: float
    """Rounded from the H100's runs where they have the routine, and otherwise that of a similar one."""
    copies: float = 0
    """Temporaries, in multiples of the matrices."""
    looped: bool = False
    """torch calls it for one matrix of a batch at a time."""
    sweeps: float = 0
    """Passes over the matrix for each column, in the parts that are no matmuls."""


def _lu(m: int, n: int, r: int) -> float:
    return m * n**2 - n**3 / 3


def _qr(m: int, n: int, r: int) -> float:
    return 2 * _lu(m, n, r)


_LU = _Routine(_lu, 2.6, copies=1)
_TRIANGULAR = _Routine(lambda m, n, r: n**2 * r, 0.3)
_TWO_TRIANGULAR = _Routine(lambda m, n, r: 2 * n**2 * r, 0.6)
_REFLECTIONS = _Routine(_qr, 1.5, looped=True)
_EIGH = _Routine(lambda m, n, r: 14 / 3 * n**3, 15, copies=3, looped=True, sweeps=1 / 6)
# Jacobi's method takes about twelve sweeps, each a pass for every sixteen columns.
_SVD = _Routine(lambda m, n, r: 6 * m * n**2 + 16 * n**3, 23, copies=2, looped=True, sweeps=3)
_ROUTINES = {
    "linalg_cholesky_ex": _Routine(lambda m, n, r: n**3 / 3, 0.4),
    "cholesky": _Routine(lambda m, n, r: n**3 / 3, 0.4),
    "cholesky_inverse": _Routine(lambda m, n, r: 2 * n**3 / 3, 0.6, copies=1),
    "linalg_ldl_factor_ex": _Routine(lambda m, n, r: n**3 / 3, 5, looped=True, sweeps=1 / 6),
    **dict.fromkeys(["linalg_lu_factor_ex", "linalg_lu", "linalg_det", "linalg_slogdet"], _LU),
    "linalg_solve_ex": _Routine(lambda m, n, r: _lu(m, n, r) + 2 * n**2 * r, 2.6, copies=1),
    "linalg_inv_ex": _Routine(lambda m, n, r: 2 * n**3, 4, copies=2),
    **dict.fromkeys(["linalg_solve_triangular", "triangular_solve"], _TRIANGULAR),
    **dict.fromkeys(["linalg_lu_solve", "cholesky_solve", "linalg_ldl_solve"], _TWO_TRIANGULAR),
    **dict.fromkeys(["geqrf", "linalg_householder_product"], _REFLECTIONS),
    "ormqr": _Routine(lambda m, n, r: (4 * m * n - 2 * n**2) * r, 1.5, looped=True),
    "linalg_qr": _Routine(lambda m, n, r: 2 * _qr(m, n, r), 2.9, copies=1, looped=True),
    "linalg_lstsq": _Routine(lambda m, n, r: _qr(m, n, r) + 3 * m * n * r, 3, copies=1, looped=True),
    **dict.fromkeys(["linalg_eigh", "linalg_matrix_sqrth"], _EIGH),
    **dict.fromkeys(["linalg_svd", "linalg_pinv", "linalg_polar"], _SVD),
    "linalg_matrix_exp": _Routine(lambda m, n, r: 12 * n**3, 0.05, copies=10),
    **dict.fromkeys(
        ["linalg_eig", "linalg_eigvals"], _Routine(lambda m, n, r: 10 * n**3, 15, 2, looped=True)
    ),
}
_VALUES_ALONE = {"linalg_eigh": lambda m, n, r: 4 / 3 * n**3, "linalg_svd": lambda m, n, r: 2 * _qr(m, n, r)}


def linear_algebra(op: Op, work: Work) -> None:
    name = base_name(op.name)
    routine = _ROUTINES[name]
    matrix = op.inputs[name in ("triangular_solve", "cholesky_solve")]  # These take the right side first.
    (n, m), batch = (
        sorted(matrix.shape[-2:]),
        max(math.prod(spec.shape[:-2]) for spec in (matrix, op.inputs[0])),
    )
    right_sides = op.outputs[0].numel // max(batch * (m if name == "ormqr" else matrix.shape[-1]), 1)
    wants_vectors = op.arg("compute_v", op.arg("compute_uv", True))
    flops = (routine.flops if wants_vectors else _VALUES_ALONE[name])(m, n, right_sides)
    if op.arg("mode") == "r":
        flops /= 2
    elif op.arg("mode") == "complete" or (wants_vectors and op.arg("full_matrices")):
        flops += 4 * m * n * (m - n)
    calls = batch if routine.looped and (m > _BATCHED_UP_TO or not routine.sweeps) else 1

    # Part of the general eigenvalue problem runs on the CPU, for as long as it takes to converge.
    work.variant = "other" if name in ("linalg_eig", "linalg_eigvals") else "other.linalg"
    work.dtype, work.matrix_flops = matrix.dtype, batch * flops * (4 if "complex" in matrix.dtype else 1)
    work.launches, work.serial_reads = 12 * calls, round(calls * n * routine.column_us / LATENCY_US)
    matrix_bytes = m * n * matrix.item_bytes
    work.extra_bytes = routine.sweeps * n * batch * matrix_bytes * (m > _BATCHED_UP_TO)
    work.temporary_bytes = round(routine.copies * matrix_bytes * batch / max(calls, 1))


def fft(op: Op, work: Work) -> None:
    source, result = op.inputs[0], op.outputs[0]
    signal = result if "c2r" in op.name else source
    lengths = [signal.shape[dim] for dim in op.arg("dim")]
    passes = [1 if length <= _IN_SHARED_MEMORY else 2 + (length > 2**20) for length in lengths]
    passes = [
        each if pow(_RADICES, 64, length) == 0 else 7 * each
        for each, length in zip(passes, lengths, strict=True)
    ]
    work.variant, work.dtype, work.launches = "other.fft", signal.dtype, sum(passes) + 2 * ("c2r" in op.name)
    work.matrix_flops = (5 if "c2c" in op.name else 2.5) * signal.numel * math.log2(math.prod(lengths))
    work.extra_bytes = max(sum(passes) - 1, 0) * work.moved_bytes
    # cuFFT overwrites the input of an inverse real transform, so torch copies it.
    copied_bytes = source.numel * source.item_bytes * ("c2r" in op.name)
    work.temporary_bytes = copied_bytes + result.touched_bytes * {1: 0, 2: 1, 3: 1}.get(
        max(passes, default=1), 4
    )
