"""The `tensorql` command imports the engine only once there is work, so that `--help` is quick."""

from __future__ import annotations

import gc
import io
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import click

from tensorql import __version__
from tensorql.shell.flags import (
    SHARED,
    comparison_options,
    given_parameters,
    limit_option,
    output_options,
    parameter_option,
    report_options,
    shared_options,
    single_option,
    strict_option,
    text_option,
)

if TYPE_CHECKING:
    from tensorql.shell.shell import Report, Script, Shell

EXIT_ERROR = 2
EXIT_INTERRUPTED = 130


def _shared(context: click.Context) -> dict[str, Any]:
    from tensorql.shell.streams import prepare_streams

    options: dict[str, Any] = context.meta.get(SHARED, {})
    prepare_streams(for_programs=options.get("format", "table") != "table")
    return options


def _session(context: click.Context) -> Shell:
    from tensorql.shell.shell import Shell

    session = Shell(**_shared(context))
    context.call_on_close(session.close)
    return session


def _run(
    context: click.Context,
    script: Script,
    parameters: Mapping[str, object] | None = None,
    origin: str | None = None,
    title: str | None = None,
) -> NoReturn:
    parameters = {**given_parameters(context), **(parameters or {})}
    context.exit(_session(context).run_script(script, parameters, origin, _reports(context), title or origin))


def _reports(context: click.Context) -> list[Report]:
    junit: list[Report] = [(path, ".xml") for path in context.meta["tensorql.junit"]]
    return [*junit, *((path, None) for path in context.meta["tensorql.report"])]


def _refuse_unused(context: click.Context, command: str) -> None:
    """Refuse flags before a command that would do nothing with them."""
    of_queries = ("strict", "store", "workers", "memory", "scheduler")
    unused = {
        "ingest": ("strict",),
        "hook-diff": ("strict",),
        "locate": of_queries,
        "invariance": of_queries,
        "impact": of_queries,
    }
    for name in unused.get(command, ()):
        if name in context.meta.get(SHARED, {}):
            raise click.UsageError(f"--{name} does not go with '{command}'")
    if command == "hook-diff" and (context.meta["tensorql.junit"] or context.meta["tensorql.report"]):
        raise click.UsageError(f"'{command}' writes no reports")


class _Commands(click.Group):
    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        """Say how to run a statement or a script that was typed as a command."""
        word = args[0]
        if word not in self.commands and not ctx.resilient_parsing:
            from tensorql.shell.manual import STATEMENTS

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
      tensorql locate model/ model.gguf
      tensorql invariance model/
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

        Repl(_session(context), given_parameters(context)).loop()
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
@single_option("--as", "name", required=True, metavar="NAME", help="The snapshot's name.")
@click.option("--replace", is_flag=True, help="Take the place of a snapshot of that name.")
@shared_options
@click.pass_context
def ingest(context: click.Context, path: str, name: str, replace: bool) -> None:
    """Copy a file, folder or URL into the store."""
    statement = "ingest $path as $name replace" if replace else "ingest $path as $name"
    _run(context, statement, {"path": path, "name": name})


@tensorql.command(short_help="Compare two snapshots, given as names or paths.")
@comparison_options(
    expect="The gate, as in 'rel_l2<=1e-3'. Repeatable.",
    align="Find and undo renames, layouts, fusion and quantisation first.",
)
@click.pass_context
def diff(context: click.Context, /, expect: tuple[str, ...], **flags: Any) -> None:
    """Compare two snapshots, given as names or paths.

    Lists the tensors that fail the gate. By default, every tensor must be equal or close.
    """
    from tensorql.statements.call import DEFAULT_GATE

    _compare(context, "diff", expect=expect or [DEFAULT_GATE], **flags)


@tensorql.command(short_help="Say why two snapshots differ, and which tensors are the likely bugs.")
@click.option("--against", metavar="GOOD", help="A run that is known to be good, as the noise floor.")
@click.option("--base", metavar="SNAP", help="The model that both sides were tuned or merged from.")
@comparison_options(
    expect="A gate, as in 'not exception'. Repeatable.",
    align="Apply the conventions, and explain only what remains.",
)
@click.pass_context
def why(context: click.Context, /, **flags: Any) -> None:
    """Say why two snapshots differ, given as names or paths. There is no gate unless you give one."""
    _compare(context, "why", **flags)


def _compare(
    context: click.Context,
    verb: str,
    ref: str,
    act: str,
    where: Sequence[str],
    expect: Sequence[str],
    allow: Sequence[str],
    options: Sequence[str],
    align: bool,
    against: str | None = None,
    base: str | None = None,
) -> NoReturn:
    from tensorql.statements.call import statement_of_flags

    texts = {
        "where": [condition for condition in where if condition],
        "with": [option for option in options if option],
        "allow": [
            text.removeprefix("allow ") for text in allow if text
        ],  # A failure prints the whole clause.
        "expect": list(expect),
    }
    if align:
        texts["with"].append("align = true")
    if base is not None:
        texts["with"].append("base = $base")
    build = partial(statement_of_flags, verb, texts, against is not None)
    parameters = {"ref": ref, "act": act, "against": against, "base": base}
    _run(context, build, parameters, title=f"{act} against {ref}")


@tensorql.command(short_help="Run a model and its port, and name each step at which the port is wrong.")
@click.argument("ref", type=click.Path(readable=False))
@click.argument("port", type=click.Path(readable=False))
@text_option("Give both sides the tokens of this text.")
@single_option("--inputs", type=click.Path(readable=False), metavar="FILE", help="Give them these arguments.")
@single_option("--runtime", metavar="NAME", help="What runs the port, such as mlx for a folder.")
@single_option("--precision", metavar="P", help="Arithmetic that the types do not show, such as tf32.")
@click.option("--exclude", metavar="PATTERN", multiple=True, help="Leave out these steps. Repeatable.")
@click.option("--trust-remote-code", is_flag=True, help="Run the code that comes with a model.")
@report_options
@output_options
@click.pass_context
def locate(context: click.Context, /, ref: str, port: str, inputs: str, **options: Any) -> None:
    """Run a model and its port, and name each step at which the port is wrong.

    REF is a transformers folder or a Hub id. PORT is a .gguf, .onnx or .pt2 file, or a folder.
    Without --text or --inputs, both get seeded token ids.
    """
    session = _session(context)
    from tensorql.shell.models import located

    command = partial(
        located, ref, port, inputs, _given(inputs, options), bool(context.meta["tensorql.report"])
    )
    sources = [path for path in (ref, port, inputs) if path]
    context.exit(session.run_command(command, sources, _reports(context), f"{port} against {ref}"))


@tensorql.command(short_help="Hold a language model's decoding, padding and batching against its prefill.")
@click.argument("model", type=click.Path(readable=False))
@text_option("Give it the tokens of this text.")
@single_option("--inputs", type=click.Path(readable=False), metavar="FILE", help="Give it these token ids.")
@click.option("--check", "checks", metavar="NAME", multiple=True, help="Run only this check. Repeatable.")
@single_option("--precision", metavar="P", help="Arithmetic that the types do not show, such as tf32.")
@click.option("--trust-remote-code", is_flag=True, help="Run the code that comes with the model.")
@report_options
@output_options
@click.pass_context
def invariance(context: click.Context, /, model: str, inputs: str, **options: Any) -> None:
    """Hold a language model's decoding, padding, batching and packing against its own plain prefill.

    MODEL is a transformers folder or a Hub id. Without --text or --inputs, it gets seeded token ids.
    """
    session = _session(context)
    from tensorql.shell.models import checked

    command = partial(checked, model, inputs, _given(inputs, options))
    sources = [path for path in (model, inputs) if path]
    context.exit(session.run_command(command, sources, _reports(context), f"the invariance of {model}"))


@tensorql.command(short_help="Say which tensors of a quantised or tuned model cost its output most.")
@click.argument("ref", type=click.Path(readable=False))
@click.argument("forms", metavar="ACT...", nargs=-1, required=True, type=click.Path(readable=False))
@single_option("--text", type=click.Path(readable=False), metavar="FILE", help="Run the model on this text.")
@single_option("--inputs", type=click.Path(readable=False), metavar="FILE", help="Give it these arguments.")
@single_option("--budget", metavar="SIZE", help="Choose a form for each tensor, to fit in this size.")
@single_option(
    "--recipe", type=click.Path(), metavar="FILE", help="Write the choice for llama-quantize, or as .json."
)
@click.option("--trust-remote-code", is_flag=True, help="Run the code that comes with the model.")
@report_options
@output_options
@click.pass_context
def impact(
    context: click.Context, /, ref: str, forms: tuple[str, ...], text: str, inputs: str, **options: Any
) -> None:
    """Say how much of the change in a model's output each changed tensor accounts for.

    REF is a transformers folder or a Hub id. ACT is a quantised or tuned form of it, in any format.
    Without --text or --inputs, a language model writes its own text.
    """
    if text and inputs:
        raise click.UsageError("give either --text or --inputs, not both")
    session = _session(context)
    from tensorql.shell.models import shared_out

    given = {name: value for name, value in options.items() if value}
    command = partial(shared_out, ref, forms, text, inputs, given)
    sources = [path for path in (ref, *forms, text, inputs) if path]
    title = f"the impact of {', '.join(forms)} on {ref}"
    context.exit(session.run_command(command, sources, _reports(context), title, given.get("recipe")))


def _given(inputs: str | None, options: dict[str, Any]) -> dict[str, Any]:
    if inputs and options["text"] is not None:
        raise click.UsageError("give either --text or --inputs, not both")
    return {name: value for name, value in options.items() if value or name == "text"}


@tensorql.command("hook-diff")
@single_option("--reference", required=True, type=click.Path(readable=False), help="The reference's hooks.")
@single_option("--actual", required=True, type=click.Path(readable=False), help="The hooks to check.")
@single_option("--prefix", help="Only the keys that start with this.")
@limit_option("max_abs")
@limit_option("mean_abs")
@limit_option("rmse")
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
