"""The `jaxjm` command. Results go to standard output, and everything else to standard error."""

import typer

from jaxjm.cli.benchmark import benchmark
from jaxjm.cli.demo import demo
from jaxjm.cli.evaluate import evaluate
from jaxjm.cli.explain import explain
from jaxjm.cli.fit import fit
from jaxjm.cli.predict import predict
from jaxjm.cli.shared import reporting_errors
from jaxjm.cli.signals import exit_on_signals
from jaxjm.cli.simulate import simulate

app = typer.Typer(
    help="Joint models of biomarkers and time to event.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # they can print local variables, and so patients' data
)
for command in (fit, predict, explain, evaluate, benchmark, simulate, demo):
    app.command()(exit_on_signals()(reporting_errors()(command)))
