"""The `nntorch` command."""

import typer

from nntorch.cli import plan, profile, train

app = typer.Typer(
    help="Train PyTorch models inside memory that is planned before the first step.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(plan.plan)
app.command()(profile.profile)
app.command()(train.train)
