"""A HiGHS wrapper that adds variables and constraints in blocks, one row per interval.

The model stays in the solver, so solving again after a change of bounds is warm-started.
"""

import highspy
import numpy as np
from numpy.typing import NDArray

from chargefed.runtime.errors import ChargefedError

type Vector = NDArray[np.float64]
type Index = NDArray[np.int32]

# These programs are small. Threads, presolve and most heuristics take longer than they save.
_OPTIONS: dict[str, bool | float | str] = {
    "output_flag": False,
    "threads": 1,
    "presolve": "off",
    "simplex_dual_edge_weight_strategy": 0,
    "mip_rel_gap": 0.0,
    "mip_abs_gap": 1e-4,
    "mip_heuristic_run_feasibility_jump": False,
    "mip_heuristic_run_rins": False,
    "mip_heuristic_run_rens": False,
    "mip_heuristic_run_root_reduced_cost": False,
}


class LinearProgram:
    def __init__(self) -> None:
        self._highs = highspy.Highs()
        self._initial_basis: list[tuple[Index, Index]] = []  # (rows, the columns that they define)
        for option, value in _OPTIONS.items():
            self._highs.setOptionValue(option, value)

    def add_variables(
        self,
        count: int,
        upper: Vector | float,
        cost: Vector | float = 0,
        *,
        lower: Vector | float = 0,
        integer: bool = False,
    ) -> Index:
        index = self._highs.getNumCol() + np.arange(count, dtype=np.int32)
        self._highs.addVars(count, np.full(count, lower, float), np.full(count, upper, float))
        self._highs.changeColsCost(count, index, np.full(count, cost, float))
        if integer:
            self._highs.changeColsIntegrality(count, index, np.ones(count, np.uint8))
        return index

    def add_constraints(
        self,
        lower: Vector | float,
        terms: list[tuple[float, Index]],
        upper: Vector | float,
        *,
        defines: Index | None = None,
    ) -> None:
        """Add `lower <= sum(factor * variable) <= upper` for each row of `terms`.

        The variables that an equation `defines` start as basic, which saves a pivot for each.
        """
        columns = np.column_stack([index for _, index in terms])
        count, width = columns.shape
        if defines is not None:
            rows = self._highs.getNumRow() + np.arange(count, dtype=np.int32)
            self._initial_basis.append((rows, defines))
        self._highs.addRows(
            count,
            np.full(count, lower, float),
            np.full(count, upper, float),
            columns.size,
            np.arange(count, dtype=np.int32) * width,
            columns.ravel(),
            np.tile([float(factor) for factor, _ in terms], count),
        )

    def set_upper_bounds(self, index: Index, upper: Vector | float) -> None:
        count = len(index)
        self._highs.changeColsBounds(count, index, np.zeros(count), np.full(count, upper, float))

    def solve(self) -> Vector:
        if self._initial_basis:
            self._set_initial_basis()
        self._highs.run()
        if (status := self._highs.getModelStatus()) != highspy.HighsModelStatus.kOptimal:
            reason = self._highs.modelStatusToString(status)
            raise ChargefedError(f"the solver found no plan ({reason}); check the inputs' units")
        return np.maximum(0, self._highs.getSolution().col_value)

    def _set_initial_basis(self) -> None:
        rows, columns = map(np.concatenate, zip(*self._initial_basis, strict=True))
        self._initial_basis = []
        basic, nonbasic = highspy.HighsBasisStatus.kBasic, highspy.HighsBasisStatus.kLower
        column_status = np.full(self._highs.getNumCol(), nonbasic, object)
        row_status = np.full(self._highs.getNumRow(), basic, object)
        column_status[columns], row_status[rows] = basic, nonbasic
        basis = highspy.HighsBasis()
        basis.col_status, basis.row_status = column_status.tolist(), row_status.tolist()
        basis.alien = False
        self._highs.setBasis(basis)

    @property
    def cost(self) -> float:
        return self._highs.getObjectiveValue()
