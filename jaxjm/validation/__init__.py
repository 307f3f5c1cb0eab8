"""How well risks foretold what happened, weighted for censoring, with confidence intervals."""
