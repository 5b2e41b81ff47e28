"""These flags belong to more than one command, or need a check of their own."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])

SHARED = "tensorql.options"
"""The options that the group and its commands share are kept under this key of `context.meta`."""


def _override(given: dict[Any, Any], key: object, value: object, what: str) -> None:
    """The later one wins, so that an alias can set defaults."""
    if given.get(key, value) != value:
        click.echo(f"warning: {what} is given more than once; the last one is used", err=True)
    given[key] = value


def _remember(context: click.Context, option: click.Parameter, values: tuple[object, ...]) -> None:
    """The group and its commands share these options."""
    for value in values:
        _override(context.meta.setdefault(SHARED, {}), option.name, value, option.opts[0])


def _only_one(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> str:
    if len(set(values)) > 1:
        raise click.BadParameter("it can be given only once")
    return values[0] if values else ""


def single_option(*names: str, **settings: Any) -> Callable[[Command], Command]:
    return click.option(*names, multiple=True, callback=_only_one, **settings)


def text_option(description: str) -> Callable[[Command], Command]:
    """An empty text is not the same as none."""

    def given(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> str | None:
        return _only_one(context, option, values) if values else None

    return click.option("--text", multiple=True, callback=given, help=description)


def output_options(command: Command) -> Command:
    """These are for a command that uses no store and no workers."""
    return shared_options(command, ("--format", "--quiet"))


def shared_options(command: Command, only: Collection[str] = ()) -> Command:
    formats = click.Choice(["table", "json", "csv", "markdown"], case_sensitive=False)
    options: dict[str, dict[str, Any]] = {
        "--store": {
            "type": click.Path(readable=False),
            "metavar": "PATH_OR_URL",
            "help": "The store. Default: $TENSORQL_STORE, else ./tensorql.zarr.",
        },
        "--format": {"type": formats, "metavar": "FORMAT", "help": "table (default), json, csv or markdown."},
        "--workers": {"type": int, "metavar": "N", "help": "Threads. Default: every core."},
        "--memory": {"metavar": "SIZE", "help": "Memory budget, such as 512MiB."},
        "--scheduler": {"metavar": "ADDRESS", "help": "Run on this dask cluster."},
        "--quiet": {"is_flag": True, "help": "Print only results, warnings and errors."},
    }
    for flag, settings in reversed(options.items()):
        if flag in only or not only:
            command = _shared_option(flag, **settings)(command)
    return command


def _shared_option(flag: str, **settings: Any) -> Callable[[Command], Command]:
    return click.option(flag, multiple=True, expose_value=False, callback=_remember, **settings)


def strict_option(command: Command) -> Command:
    description = "Judge provenance and every unread part too, and insist on a gate."
    return _shared_option("--strict", is_flag=True, help=description)(command)


def _collect(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> None:
    context.meta.setdefault(f"tensorql.{option.name}", []).extend(values)


def _collected(flag: str, **settings: Any) -> Callable[[Command], Command]:
    return click.option(flag, multiple=True, expose_value=False, callback=_collect, **settings)


def report_options(command: Command) -> Command:
    report = "Write a report: .html, .md, .json, .csv, .xml, .parquet, .png or .svg."
    command = _collected("--report", type=click.Path(), metavar="FILE", help=report)(command)
    return _collected("--junit", type=click.Path(), metavar="FILE", help="Write JUnit XML.")(command)


def parameter_option(command: Command) -> Command:
    return _collected("--param", metavar="NAME=VALUE", help="The value of $NAME. Repeatable.")(command)


def given_parameters(context: click.Context) -> dict[str, object]:
    from tensorql.language.values import Argument

    parameters: dict[str, object] = {}
    for pair in context.meta.get("tensorql.param", ()):
        name, equals, value = pair.partition("=")
        if not equals or not name.strip().removeprefix("$").isidentifier():
            raise click.BadParameter(f"{pair!r} is not NAME=VALUE", context, param_hint="--param")
        name = name.strip().removeprefix("$")
        _override(parameters, name, Argument(value), f"--param {name}")
    return parameters


def _limit(context: click.Context, option: click.Parameter, values: tuple[float, ...]) -> float | None:
    if any(value != value for value in values):
        raise click.BadParameter("no error is greater than NaN, so this limit could never fail")
    return min(values, default=None)


def limit_option(metric: str) -> Callable[[Command], Command]:
    flag = f"--fail-{metric.replace('_', '-')}"
    description = f"Fail above this {metric}."
    return click.option(flag, metric, type=float, multiple=True, callback=_limit, help=description)


def comparison_options(expect: str, align: str) -> Callable[[Command], Command]:
    """Return the arguments and flags of `diff` and `why`, given the help of the two that differ."""
    decorators = (
        click.argument("ref", type=click.Path(readable=False)),
        click.argument("act", type=click.Path(readable=False)),
        click.option(
            "--where", metavar="COND", multiple=True, help="Which tensors, as in 'ndim=2'. Repeatable."
        ),
        click.option("--expect", metavar="COND", multiple=True, help=expect),
        click.option(
            "--allow",
            metavar="STATUS",
            multiple=True,
            help="Accept missing, extra, shape or value. Repeatable.",
        ),
        click.option(
            "--with", "options", metavar="KEY=VALUE", multiple=True, help="An option, as in atol=1e-3."
        ),
        click.option("--align", is_flag=True, help=align),
        report_options,
        strict_option,
        shared_options,
    )

    def decorate(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate
