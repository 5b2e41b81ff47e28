"""`%load_ext tensorql` adds the `%%tql` and `%tql` magics."""

from __future__ import annotations

from functools import cache
from typing import Any

from tensorql.connection import Connection, connect
from tensorql.core.errors import TensorQLError
from tensorql.language.ast import Parameter, walk
from tensorql.language.parser import parse
from tensorql.result import Result


def load_ipython_extension(ipython: Any) -> None:
    from IPython.core.error import UsageError
    from IPython.core.magic import no_var_expand
    from IPython.display import display

    own_connection = cache(connect)

    def tql(line: str, cell: str | None = None) -> Result | None:
        """Run TensorQL statements. `$name` is the notebook's variable of that name.

        `%%tql runs` uses the connection in the variable `runs`. Otherwise it is the one in `db`
        if there is one, else one to the default store. The last statement's result is the cell's value.
        """
        variables = ipython.user_ns
        script, chosen = (line, "") if cell is None else (cell, line.strip())
        db = variables.get(chosen or "db")
        if chosen and not isinstance(db, Connection):
            raise UsageError(f"'{chosen}' is not a connection; statements go on the lines below %%tql")
        try:
            nodes = (node for statement in parse(script) for node in walk(statement))
            used = {node.name for node in nodes if isinstance(node, Parameter)} & variables.keys()
            connection = db if isinstance(db, Connection) else own_connection()
            results = connection.execute(script, **{name: variables[name] for name in used})
        except TensorQLError as error:
            raise UsageError(str(error)) from None
        for result in results[:-1]:
            display(result)
        return results[-1] if results else None

    ipython.register_magic_function(no_var_expand(tql), "line_cell")
