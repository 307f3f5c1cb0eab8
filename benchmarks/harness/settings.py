"""What was asked for, and so which sizes and cases a section runs."""

from dataclasses import dataclass
from operator import call
from pathlib import Path

from benchmarks.harness.markdown import paragraph
from benchmarks.harness.processes import in_new_process


@dataclass(frozen=True)
class Settings:
    quick: bool = False
    only: tuple[str, ...] = ()
    plot: Path | None = None

    def size(self, full, *, quick):
        return quick if self.quick else full

    def cases(self, every, *, quick):
        """The chosen items of the dictionary `every`. `quick` names those of a quick run."""
        if named := {name: every[name] for name in every if name in self.only}:
            return named
        if self.quick:
            self.leaves_out(*(name for name in every if name not in quick))
        return {name: every[name] for name in self.size(every, quick=quick)}

    def isolation(self):
        """How to run each case: `in_new_process`, but in this one in a quick run."""
        shares = self.leaves_out(
            "a new process for each row, so first calls share what is compiled"
        )
        return call if shares else in_new_process

    def leaves_out(self, *names):
        """Whether this run does without these parts, which it then names."""
        if self.quick and names:
            paragraph(f"Left out by --quick: {'; '.join(names)}.")
        return self.quick
