"""Options that select where a command's work runs."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import click

import dhbow
from dhbow.cli.options.parsing import POSITIVE_INTEGER, CommandFunction, OptionDecorator, combine_options
from dhbow.cli.options.verbosity import is_quiet


class ClusterOptions(NamedTuple):
    """The values of `cluster_options`."""

    workers: int | None
    worker_memory: str | None
    scheduler: str | None
    dashboard_address: str | None
    performance_report: str | None

    @property
    def scratch_directory(self) -> str | None:
        """The directory for temporary stores. Workers on other hosts cannot access this host's temporary directory."""
        return "." if self.scheduler else None

    @contextmanager
    def open_cluster(self) -> Iterator[None]:
        """Run the block on the selected cluster or on threads, with progress bars."""
        if self.performance_report and not (self.workers or self.scheduler):
            raise click.UsageError("--performance-report requires --workers or --scheduler.")
        with ExitStack() as stack:
            cluster = dhbow.cluster(
                self.workers, self.scheduler, worker_memory=self.worker_memory, dashboard_address=self.dashboard_address
            )
            client = stack.enter_context(cluster)
            if client and not is_quiet():
                click.echo(f"Dashboard: {client.dashboard_link}", err=True)
            if self.performance_report:
                from dhbow.cli.performance_report import save_performance_report

                stack.enter_context(save_performance_report(self.performance_report))
            if not is_quiet():
                stack.enter_context(dhbow.show_progress())
            yield


def make_cluster_options(default_workers_description: str) -> OptionDecorator:
    """Return a decorator that adds the options, and passes their values as one `ClusterOptions` named `execution`."""
    add_options = combine_options(
        click.option(
            "--workers",
            type=POSITIVE_INTEGER,
            metavar="N",
            show_default=default_workers_description,
            help="Number of local worker processes to start.",
        ),
        click.option(
            "--worker-memory",
            metavar="SIZE",
            show_default="total memory divided by the number of workers",
            help="Memory limit of each local worker, such as 2GB.",
        ),
        click.option(
            "--scheduler",
            metavar="ADDRESS",
            show_default="none",
            help="Address of the Dask scheduler to run on, instead of this machine.",
        ),
        click.option(
            "--dashboard-address",
            metavar="[HOST:]PORT",
            show_default="127.0.0.1:8787, or a free port",
            help="Address of the local workers' dashboard. Port 0 selects a free port. Requires --workers.",
        ),
        click.option(
            "--performance-report",
            metavar="FILE",
            show_default="none",
            help="Local HTML file for Dask's performance report. Requires --workers or --scheduler.",
        ),
    )

    def add_cluster_options(command: CommandFunction) -> CommandFunction:
        @functools.wraps(command)
        def run_command(
            *,
            workers: int | None,
            worker_memory: str | None,
            scheduler: str | None,
            dashboard_address: str | None,
            performance_report: str | None,
            **arguments: object,
        ) -> None:
            execution = ClusterOptions(workers, worker_memory, scheduler, dashboard_address, performance_report)
            command(execution=execution, **arguments)

        return add_options(run_command)

    return add_cluster_options


cluster_options = make_cluster_options("none; the work runs on threads")
