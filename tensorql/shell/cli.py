"""The `tensorql` command. It imports the engine only once there is work, so that `--help` is quick."""

from __future__ import annotations

import gc
import io
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import click

from tensorql import __version__

if TYPE_CHECKING:
    from tensorql.shell.shell import Shell

Command = TypeVar("Command", bound=Callable[..., Any])

EXIT_ERROR = 2
EXIT_INTERRUPTED = 130
_SHARED = "tensorql.options"


def _override(given: dict[Any, Any], key: object, value: object, what: str) -> None:
    """The later one wins, so that an alias can set defaults."""
    if given.get(key, value) != value:
        click.echo(f"warning: {what} is given more than once; the last one is used", err=True)
    given[key] = value


def _remember(context: click.Context, option: click.Parameter, values: tuple[object, ...]) -> None:
    """The group and its commands share these options."""
    for value in values:
        _override(context.meta.setdefault(_SHARED, {}), option.name, value, option.opts[0])


def _only_one(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> str:
    if len(set(values)) > 1:
        raise click.BadParameter("it can be given only once")
    return values[0] if values else ""


def _single(*names: str, **settings: Any) -> Callable[[Command], Command]:
    return click.option(*names, multiple=True, callback=_only_one, **settings)


def shared_options(command: Command) -> Command:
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


def _parameters(context: click.Context) -> dict[str, object]:
    from tensorql.language.values import Argument

    parameters: dict[str, object] = {}
    for pair in context.meta.get("tensorql.param", ()):
        name, equals, value = pair.partition("=")
        if not equals or not name.strip().removeprefix("$").isidentifier():
            raise click.BadParameter(f"{pair!r} is not NAME=VALUE", context, param_hint="--param")
        name = name.strip().removeprefix("$")
        _override(parameters, name, Argument(value), f"--param {name}")
    return parameters


def _shared(context: click.Context) -> dict[str, Any]:
    from tensorql.shell.streams import prepare_streams

    options: dict[str, Any] = context.meta.get(_SHARED, {})
    prepare_streams(for_programs=options.get("format", "table") != "table")
    return options


def _session(context: click.Context) -> Shell:
    from tensorql.shell.shell import Shell

    session = Shell(**_shared(context))
    context.call_on_close(session.close)
    return session


def _run(
    context: click.Context,
    script: str,
    parameters: Mapping[str, object] | None = None,
    origin: str | None = None,
    title: str | None = None,
) -> NoReturn:
    reports: list[tuple[str, str | None]] = [(path, ".xml") for path in context.meta["tensorql.junit"]]
    reports += [(path, None) for path in context.meta["tensorql.report"]]
    parameters = {**_parameters(context), **(parameters or {})}
    context.exit(_session(context).run_script(script, parameters, origin, reports, title or origin))


def _refuse_unused(context: click.Context, command: str) -> None:
    """Flags before a command that would do nothing with them."""
    if command in ("ingest", "hook-diff") and "strict" in context.meta.get(_SHARED, {}):
        raise click.UsageError(f"--strict does not go with '{command}'")
    if command == "hook-diff" and (context.meta["tensorql.junit"] or context.meta["tensorql.report"]):
        raise click.UsageError(f"'{command}' writes no reports")


def _all_of(keyword: str, conditions: Sequence[str]) -> str:
    """One condition that holds where each of these does."""
    if len(conditions) == 1:
        return conditions[0]
    from tensorql.language.parser import parse_clause

    for condition in conditions:
        parse_clause(keyword, condition)  # Each must stand alone, or it could reach out of its brackets.
    return " and ".join(f"({condition}\n)" for condition in conditions)


class _Commands(click.Group):
    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        """Say how to run a statement or a script that was typed as a command."""
        from tensorql.shell.manual import STATEMENTS

        word = args[0]
        if word not in self.commands and not ctx.resilient_parsing:
            if word in STATEMENTS:
                ctx.fail(
                    f"'{word}' is a statement; run it as: tensorql -c \"{STATEMENTS[word].examples[0]}\""
                )
            if word.lower().endswith(".tql"):
                ctx.fail(f"run a script as: tensorql run {word}")
        return super().resolve_command(ctx, args)


@click.group(
    cls=_Commands,
    invoke_without_command=True,
    subcommand_metavar="[COMMAND [ARGS]...]",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Exit codes: 0 every gate held, 1 a gate failed, 2 an error, 130 interrupted.",
)
@click.option(
    "-c", "--command", "statements", multiple=True, metavar="STATEMENTS", help="Run these and exit."
)
@parameter_option
@report_options
@strict_option
@shared_options
@click.version_option(__version__, message="tensorql %(version)s")
@click.pass_context
def tensorql(context: click.Context, statements: tuple[str, ...]) -> None:
    """Are two sets of tensors the same, and if not, where and why?

    With no command, opens the shell, or runs the script on standard input.

    \b
      tensorql diff ref.safetensors act.safetensors
      tensorql why ref.safetensors act.gguf
      tensorql run audit.tql --param tol=1e-3 --report audit.html
    """
    if context.invoked_subcommand is not None:
        if statements:
            raise click.UsageError(f"-c does not go with '{context.invoked_subcommand}'")
        _refuse_unused(context, context.invoked_subcommand)
    elif statements:
        _run(context, "\n;".join(statements))
    elif sys.stdin is not None and sys.stdin.isatty():
        if context.meta["tensorql.junit"] or context.meta["tensorql.report"]:
            raise click.UsageError("a report needs -c or a script; in the shell, use: into 'FILE'")
        from tensorql.shell.repl import Repl

        Repl(_session(context), _parameters(context)).loop()
    else:
        from tensorql.shell.streams import read_script

        _run(context, read_script("-"))


@tensorql.command()
@click.argument("script", type=click.Path(readable=False, allow_dash=True))
@parameter_option
@report_options
@strict_option
@shared_options
@click.pass_context
def run(context: click.Context, script: str) -> None:
    """Run a script of statements and gates."""
    from tensorql.shell.streams import read_script

    _run(context, read_script(script), origin=None if script == "-" else script)


@tensorql.command()
@click.argument("path", type=click.Path(readable=False))
@_single("--as", "name", required=True, metavar="NAME", help="The snapshot's name.")
@click.option("--replace", is_flag=True, help="Take the place of a snapshot of that name.")
@shared_options
@click.pass_context
def ingest(context: click.Context, path: str, name: str, replace: bool) -> None:
    """Copy a file, folder or URL into the store."""
    statement = "ingest $path as $name replace" if replace else "ingest $path as $name"
    _run(context, statement, {"path": path, "name": name})


@tensorql.command(short_help="Compare two snapshots, given as names or paths.")
@click.argument("ref", type=click.Path(readable=False))
@click.argument("act", type=click.Path(readable=False))
@click.option("--where", metavar="COND", multiple=True, help="Which tensors, as in 'ndim=2'. Repeatable.")
@click.option("--expect", metavar="COND", multiple=True, help="The gate, as in 'rel_l2<=1e-3'. Repeatable.")
@click.option(
    "--allow", metavar="STATUS", multiple=True, help="Accept missing, extra, shape or value. Repeatable."
)
@click.option("--with", "options", metavar="KEY=VALUE", multiple=True, help="An option, as in atol=1e-3.")
@click.option("--align", is_flag=True, help="Find and undo renames, layouts, fusion and quantisation first.")
@report_options
@strict_option
@shared_options
@click.pass_context
def diff(
    context: click.Context,
    ref: str,
    act: str,
    where: tuple[str, ...],
    expect: tuple[str, ...],
    allow: tuple[str, ...],
    options: tuple[str, ...],
    align: bool,
) -> None:
    """Compare two snapshots, given as names or paths.

    Lists the tensors that fail the gate. By default, every tensor must be equal or close.
    """
    from tensorql.testing import DEFAULT_GATE

    clauses = _clauses(where, [*options, *["align = true"] * align], allow, expect or [DEFAULT_GATE])
    _run(context, f"diff $ref $act{clauses}", {"ref": ref, "act": act}, title=f"{ref} against {act}")


def _clauses(
    where: Sequence[str], options: Sequence[str], allow: Sequence[str], expect: Sequence[str]
) -> str:
    clauses = {
        "where": _all_of("where", [condition for condition in where if condition]),
        "with": "\n, ".join(options),
        "allow": "\n, ".join(text.removeprefix("allow ") for text in allow),  # A failure prints it whole.
    }
    # A line each, so that a comment in one clause cannot swallow the gate.
    gate = f"\nexpect {_all_of('expect', expect)}" if expect else ""
    return "".join(f"\n{key} {text}" for key, text in clauses.items() if text) + gate


@tensorql.command(short_help="Say why two snapshots differ, and which tensors are the likely bugs.")
@click.argument("ref", type=click.Path(readable=False))
@click.argument("act", type=click.Path(readable=False))
@click.option("--against", metavar="GOOD", help="A run that is known to be good, as the noise floor.")
@click.option("--base", metavar="SNAP", help="The model that both sides were tuned or merged from.")
@click.option("--where", metavar="COND", multiple=True, help="Which tensors, as in 'ndim=2'. Repeatable.")
@click.option("--expect", metavar="COND", multiple=True, help="A gate, as in 'not exception'. Repeatable.")
@click.option(
    "--allow", metavar="STATUS", multiple=True, help="Accept missing, extra, shape or value. Repeatable."
)
@click.option("--with", "options", metavar="KEY=VALUE", multiple=True, help="An option, as in atol=1e-3.")
@click.option("--align", is_flag=True, help="Apply the conventions, and explain only what remains.")
@report_options
@strict_option
@shared_options
@click.pass_context
def why(
    context: click.Context, /, ref: str, act: str, against: str | None, base: str | None, **flags: Any
) -> None:
    """Say why two snapshots differ, given as names or paths. There is no gate unless you give one."""
    options = [*flags["options"], *["align = true"] * flags["align"], *["base = $base"] * (base is not None)]
    clauses = _clauses(flags["where"], options, flags["allow"], flags["expect"])
    statement = f"why $ref $act{' against $good' * (against is not None)}{clauses}"
    _run(
        context,
        statement,
        {"ref": ref, "act": act, "good": against, "base": base},
        title=f"{ref} against {act}",
    )


def _limit(context: click.Context, option: click.Parameter, values: tuple[float, ...]) -> float | None:
    if any(value != value for value in values):
        raise click.BadParameter("no error is greater than NaN, so this limit could never fail")
    return min(values, default=None)


def _limit_option(metric: str) -> Callable[[Command], Command]:
    flag = f"--fail-{metric.replace('_', '-')}"
    description = f"Fail above this {metric}."
    return click.option(flag, metric, type=float, multiple=True, callback=_limit, help=description)


@tensorql.command("hook-diff")
@_single("--reference", required=True, type=click.Path(readable=False), help="The reference's hooks.")
@_single("--actual", required=True, type=click.Path(readable=False), help="The hooks to check.")
@_single("--prefix", help="Only the keys that start with this.")
@_limit_option("max_abs")
@_limit_option("mean_abs")
@_limit_option("rmse")
@click.option("--allow-missing", "missing", is_flag=True, help="Accept keys that the actual lacks.")
@click.option("--allow-shape-mismatch", "shape", is_flag=True, help="Accept shapes that differ.")
@click.option("--allow-extra", "extra", is_flag=True, help="Accept keys that only the actual has.")
@shared_options
@click.pass_context
def hook_diff(context: click.Context, /, reference: str, actual: str, prefix: str, **flags: Any) -> None:
    """Stand in for the hook_diff tool of burn_trellis."""
    from tensorql.compat import hook_diff as tool
    from tensorql.core.secrets import without_secrets
    from tensorql.shell.streams import write_line

    limits = {metric: flags.pop(metric) for metric in tool.METRICS}
    allowed = [status for status, is_allowed in flags.items() if is_allowed]
    outcome = tool.hook_diff(_session(context).db, reference, actual, prefix, limits, allowed)
    if outcome.lines:
        write_line(sys.stdout, without_secrets("\n".join(outcome.lines)))
    if outcome.failure:
        write_line(sys.stderr, without_secrets(outcome.failure))
        context.exit(1)


@tensorql.command("help")
@click.argument("topic", nargs=-1)
@click.pass_context
def language_help(context: click.Context, topic: tuple[str, ...]) -> None:
    """Explain a statement, a clause or a metric."""
    from tensorql.shell.help import help_text
    from tensorql.shell.streams import screen_of, write_line

    _shared(context)
    write_line(sys.stdout, help_text(" ".join(topic), screen_of(sys.stdout)))


@tensorql.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the script that sets up tab completion.

    \b
      eval "$(tensorql completion bash)"
    """
    from click.shell_completion import get_completion_class

    completer = get_completion_class(shell)
    assert completer is not None
    click.echo(completer(tensorql, {}, "tensorql", "_TENSORQL_COMPLETE").source())


def exit_code(arguments: Sequence[str]) -> int:
    try:
        return int(tensorql.main(arguments, "tensorql", standalone_mode=False) or 0)
    except click.ClickException as error:
        from tensorql.core.secrets import without_secrets

        error.show(usage := io.StringIO())
        click.echo(without_secrets(usage.getvalue()), nl=False, err=True)
    except (click.Abort, KeyboardInterrupt):
        # After an interrupt inside exec, as when a dataclass is made, Python would end by the signal anyway.
        exec("")
        click.echo("interrupted", err=True)
        return EXIT_INTERRUPTED
    except Exception as error:
        from tensorql.shell.streams import report_error

        report_error(error)
    return EXIT_ERROR


def main() -> NoReturn:
    # Imports make many objects and little garbage, so collecting during them, or at exit, is time lost.
    gc.set_threshold(200_000)
    code = exit_code(sys.argv[1:])
    gc.freeze()
    sys.exit(code)
