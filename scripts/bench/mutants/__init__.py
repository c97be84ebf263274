"""Right kernels, and wrong ones made from them by the kinds of mistake that kernels really have.

Each op has one plain kernel, in which `variant` switches on a mistake or another right method.
`wrappers.py` has the mistakes that any kernel can make.
"""

from scripts.bench.mutants import attention, losses, masked, optimizers, products, rows, wrappers
from scripts.bench.mutants.subject import RIGHT, Mutant

SUBJECTS = (*products.SUBJECTS, *attention.SUBJECTS, *rows.SUBJECTS, *optimizers.SUBJECTS)
SUBJECTS += (*losses.SUBJECTS, *masked.SUBJECTS)
MUTANTS = (*(m for subject in SUBJECTS for m in subject.mutants()), *wrappers.mutants(SUBJECTS))

__all__ = ["MUTANTS", "RIGHT", "Mutant"]
