"""This answers `help` and `help TOPIC`."""

from __future__ import annotations

from collections.abc import Iterable

from tensorql.core.errors import TensorQLError, did_you_mean
from tensorql.output.text.screen import Screen, wrapped
from tensorql.shell import manual
from tensorql.shell.vocabulary import GLOSSARIES, glossary, registry

_ENTRIES = {**manual.STATEMENTS, **manual.CLAUSES, "views": manual.VIEWS, **manual.OTHER_TOPICS}
_ALSO_UNDER = {
    **dict.fromkeys(("in", "results", "result", "subquery"), "from"),
    **dict.fromkeys(("runs", "steps", "coordinates", "checkpoints"), "series"),
    **dict.fromkeys(
        ("like", "contains", "matches", "between", "case", "count", "avg", "median"), "expressions"
    ),
    **dict.fromkeys(("round", "floor", "ceil", "ln", "log2", "log10", "operators"), "expressions"),
    **dict.fromkeys(("chart", "charts", "plots"), "plot"),
    "ls": "show",
    "describe": "list",
    "gate": "expect",
    "gates": "expect",
    "quit": "keys",
}
_VIEW_STEPS = (
    "view",
    "rename",
    "keep",
    "skip",
    "map",
    "derive",
    "gather",
    "split",
    "stack",
    "unstack",
    "sort",
    "merge",
)
_KEYS = {
    "Enter": "run the statement if it is complete, else start another line",
    "Alt-Enter": "start another line",
    "Tab": "complete a keyword, snapshot, column, tensor name or path",
    "Up, Ctrl-R": "recall or search the history",
    "Right": "take the grey suggestion",
    "Ctrl-C": "cancel the query, or clear the line",
    "Ctrl-D, quit": "leave",
}
TOPICS = (*_ENTRIES, *GLOSSARIES, "keys")


def help_text(topic: str, screen: Screen) -> str:
    topic = topic.lower().removesuffix(" by").removesuffix(" axis")
    if topic in _VIEW_STEPS and topic in glossary("functions"):
        return "\n".join([*_word(topic, screen), "", *_entry(manual.VIEWS, screen)])
    topic = "views" if topic in _VIEW_STEPS else _ALSO_UNDER.get(topic, topic)
    if not topic:
        lines = _definitions(
            ((entry.syntax, entry.description) for entry in manual.STATEMENTS.values()), screen
        )
        topics = f"help diff (any statement), views, series, expressions, {', '.join(GLOSSARIES)}, keys"
        lines += screen.wrap(f"A snapshot is a name, or a path or URL in quotes. For examples: {topics}")
    elif topic in _ENTRIES:
        lines = _entry(_ENTRIES[topic], screen)
    elif topic == "clauses":
        lines = _definitions(((entry.syntax, entry.description) for entry in manual.CLAUSES.values()), screen)
        lines += screen.wrap("Write them in any order; they apply in this one. 'help having' has examples.")
    elif topic in TOPICS:
        lines = _definitions((_KEYS if topic == "keys" else glossary(topic)).items(), screen)
    else:
        lines = _word(topic, screen)
    return "\n".join(lines)


def _entry(entry: manual.HelpEntry, screen: Screen) -> list[str]:
    text = f"{entry.description[0].upper()}{entry.description[1:]}. {entry.more}".strip()
    examples = [f"  {screen.paint(example, 'green')}" for example in entry.examples]
    return [screen.paint(entry.syntax, "bold"), *screen.wrap(text), "", *examples]


def _word(word: str, screen: Screen) -> list[str]:
    bare = word.removeprefix("ref_").removeprefix("act_")
    for spelling in (word, bare):
        homes = [name for name in GLOSSARIES if spelling in glossary(name)]
        if homes:
            usage = (
                [screen.paint(registry("functions")[spelling].usage, "bold")] if "functions" in homes else []
            )
            meanings = ((spelling, f"{glossary(home)[spelling]} (help {home})") for home in homes)
            return usage + _definitions(meanings, screen)
    known = [*TOPICS, *(word for name in GLOSSARIES for word in glossary(name))]
    raise TensorQLError(
        f"no help on '{word}'", hints=did_you_mean(word, known) or ["'help' lists the topics"]
    )


def _definitions(pairs: Iterable[tuple[str, str]], screen: Screen) -> list[str]:
    listed = list(pairs)
    margin = max(len(term) for term, _ in listed) + 2
    lines = []
    for term, meaning in listed:
        first, *rest = wrapped(meaning, (screen.width or 100) - margin)
        lines += [screen.paint(term.ljust(margin), "bold") + first, *(" " * margin + line for line in rest)]
    return lines
