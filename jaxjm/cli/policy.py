"""The options with which the commands treat duplicated, implausible and invalid rows."""

from typing import Annotated

from jaxjm.cli.shared import option

CheckInputs = Annotated[bool, option("Look for implausible values, and for another unit.")]
DuplicateVisits = Annotated[str, option("raise, drop or keep, for rows that are exact duplicates.")]
OnInvalid = Annotated[str, option("raise, or flag to score the patients whose rows are valid.")]
