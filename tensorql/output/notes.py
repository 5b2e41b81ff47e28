"""The notes of `why` are put into words here, and nowhere else."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from math import ceil, floor

from tensorql.answer import notes as n
from tensorql.answer.notes import Note, Remark
from tensorql.core.errors import some_of
from tensorql.core.units import counted

Spell = Callable[[str], str]
"""Such a function gives a tensor's name, or its pattern in a line that stands for several tensors."""

_SIDES = {"ref": "reference", "act": "actual"}
_LONGEST_EXPRESSION = 120
_REMARKS = {
    Remark.TRANSPOSED: "the last two axes are swapped",
    Remark.VALUES_DIFFER: "its values differ too",
    Remark.ROUNDING_REMAINS: "what remains is rounding",
    Remark.NOISE_REMAINS: "what remains is within the noise",
    Remark.MORE_REMAINS: "a smaller, unexplained difference remains",
    Remark.MATCHES_AS_IT_STANDS: "it matches the reference as it stands",
    Remark.INPUTS_DIFFER: "the two runs were given different inputs",
    Remark.NOT_UPDATED: "the actual is the base, with no update",
    Remark.ZEROED: "the actual is zero wherever it differs",
    Remark.STILL_DIFFERS: "the rules of GGUF do not account for that",
    Remark.NOT_COMPARED: "its values could not be compared",
    Remark.LEFT_OUT: "a GGUF file does not hold it",
    Remark.ADDED: "a GGUF file works it out from the config",
    Remark.ALONE: "no other tensor differs in this way",
    Remark.KIN_ARE_THERE: "the rest of its pattern is there",
    Remark.PATTERN_DROPPED: "its whole pattern is missing",
    Remark.NUMBER_CHANGED: "a layer must keep its number",
}


def worded(notes: Iterable[Note], spell: Spell | None = None) -> str:
    text = ""
    separator = ""
    for note in notes:
        text += separator + _words(note, spell)
        separator = ", " if isinstance(note, n.After) else "; "
    return text


def _words(note: Note, spell: Spell | None) -> str:
    if isinstance(note, Remark):
        return _REMARKS[note]
    words = _of_movement(note) or _of_values(note, spell or str) or _of_place(note, spell)
    words = words or _of_remainder(note) or _of_description(note) or _of_reason(note, spell)
    assert words, note
    return words


def _of_movement(note: Note) -> str | None:
    match note:
        case n.AxisOrder(order):
            return f"the reference's axes are in the order {list(order)}"
        case n.Reshaped(shape, wanted):
            return f"the same values in shape {list(shape)}, not {list(wanted)}"
        case n.StoredAs(order, shape):
            return f"stored with its axes in the order {list(order)}, under the shape {list(shape)}"
        case n.ReadAs(shape, order):
            return (
                f"the reference's memory was read as {list(shape)}, with its axes in the order {list(order)}"
            )
        case n.Mirrored(axes, order):
            reordered = f", and has the reference's axes in the order {list(order)}" if order else ""
            return f"the actual is mirrored along its axes {list(axes)}{reordered}"
        case n.HalvesSwapped(axis):
            return f"the two halves of axis {axis} are swapped"
        case n.Padded(extras, subscript, on_reference):
            places = ", ".join(_extra(*extra) for extra in extras)
            advice = f"to compare the rest, map the reference to x[{subscript}]"
            return f"the reference has {places}; {advice}" if on_reference else f"the actual has {places}"
        case n.Rotary(heads, size, axis, is_interleaved, True):
            how = "the two halves of each head are interleaved"
            if not is_interleaved:
                how = "the pairs of each head are split into halves"
            return f"{how}: {counted(heads, 'head')} of size {size} along axis {axis}"
        case n.Rotary(_, size, axis, is_interleaved):
            how = "its two halves are interleaved" if is_interleaved else "the even positions come first"
            return f"the order differs within blocks of {size} along axis {axis}: in each, {how}"
        case n.RowsMoved(count, size, axis):
            return f"{count:,} of the {size:,} slices along axis {axis} are in another order"
        case n.KeyOrder(key, False):
            return f"its rows do not follow those of '{key}', which are in another order"
        case n.KeyOrder(key, follows):
            return f"the rows of '{key}' are in another order" + (
                ", and its own with them" if follows else ""
            )
        case n.Shifted(axis, distance):
            later, earlier = (f"[{':, ' * axis}{key}]" for key in (f"{abs(distance)}:", f":-{abs(distance)}"))
            overlap = f"act{earlier} is ref{later}" if distance > 0 else f"act{later} is ref{earlier}"
            way = f"towards the {'front' if distance > 0 else 'end'} of axis {axis}"
            return f"the actual is the reference moved by {abs(distance)} {way}: {overlap}"
    return None


def _extra(axis: int, front: int, end: int) -> str:
    ends = [f"{count:,} more at the {word}" for count, word in ((front, "front"), (end, "end")) if count]
    return f"{' and '.join(ends)} of axis {axis}"


def _of_values(note: Note, spell: Spell) -> str | None:
    match note:
        case n.Affine():
            return f"the actual is the reference{_arithmetic(note)}"
        case n.Rounded(dtype, is_all):
            return (
                f"the actual is the reference rounded to {dtype}"
                if is_all
                else f"the values are rounded to {dtype}"
            )
        case n.Mapped(expression, of_reference):
            result, argument = ("actual", "reference") if of_reference else ("reference", "actual")
            return f"the {result} is {expression}, where x is the {argument}"
        case n.FactorsFrom(name, side, form, axis):
            return (
                f"the actual is the reference {form} the {_SIDES[side]}'s '{spell(name)}' along axis {axis}"
            )
        case n.FoldedNorm(norm, True):
            return f"each channel has the factor of the batch norm '{spell(norm)}', which is folded into it"
        case n.FoldedNorm(norm):
            return f"it is the bias that results from folding the batch norm '{spell(norm)}'"
        case n.InUpdate(n.Affine() as change):
            return f"the actual's change from the base is the reference's{_arithmetic(change)}"
        case n.InUpdate(inner):
            return f"in the change from the base, {_words(inner, spell)}"
    return None


def _arithmetic(change: n.Affine) -> str:
    words = ""
    if change.divisor is not None:
        words = f" divided by {change.divisor:.9g}"
    elif change.scale != 1:
        words = f" times {change.scale:.9g}"
    if change.offset:
        words += f" {'plus' if change.offset > 0 else 'minus'} {abs(change.offset):.9g}"
    return words


def _of_place(note: Note, spell: Spell | None) -> str | None:
    name_of = spell or str
    match note:
        case n.Elsewhere(name, side):
            return f"it is '{name_of(name)}' in the {_SIDES[side]}"
        case n.PartOf(whole, parts, is_proven):
            return f"{'it is' if is_proven else 'its place is'} {_parts(parts, spell)} of '{name_of(whole)}'"
        case n.InParts(axis, names):
            listed = some_of([name_of(name) for name in names])
            return f"the actual holds it in {len(names):,} parts along axis {axis}: {listed}"
        case n.Holds(names, is_part, is_proven):
            verb = "is a part of" if is_part else "holds"
            listed = some_of([name_of(name) for name in names])
            return f"it {verb}{'' if is_proven else ', or should,'} the reference's {listed}"
        case n.CopyOf(name, lacking, is_transposed):
            copy = "the transpose" if is_transposed else "a copy"
            return f"{copy} of '{name_of(name)}' that the {_SIDES[lacking]} does not store"
        case n.Untied(name):
            return f"in the reference it is tied to '{name_of(name)}', and in the actual it alone differs"
        case n.FoldedInto(name):
            return f"it is folded into '{name_of(name)}'"
        case n.Quantised(storage, "ref"):
            return f"the reference is quantised as {storage}; add '| dequantize' to it"
        case n.Quantised(storage, packed):
            return f"{'the actual' if packed else 'it'} is quantised as {storage}"
        case n.PartOfQuantised(name):
            return f"a part of the reference's quantised '{name_of(name)}'"
        case n.OneSided(lacking):
            return f"no tensor of the {_SIDES[lacking]} was found to hold its values"
    return None


def _parts(parts: Iterable[n.Part], spell: Spell | None) -> str:
    texts = []
    for part in parts:
        if part.stop is None:
            texts.append(f"{'a slice' if spell else f'slice {part.start}'} along axis {part.axis}")
        else:
            within = f" in each of {part.groups:,} groups" if part.groups > 1 else ""
            texts.append(f"{part.start}:{part.stop}{within} along axis {part.axis}")
    return " of ".join(texts)


def _of_remainder(note: Note) -> str | None:
    match note:
        case n.Rival(causes):
            return f"{' and '.join(causes) or 'another such fix'} fits as well"
        case n.After(expression):
            return f"after {expression[:_LONGEST_EXPRESSION]}"
        case n.Remainder(rel_l2, True):
            return f"that leaves rel_l2 {rel_l2:.2g}"
        case n.Remainder(rel_l2):
            return f"rel_l2 {rel_l2:.2g}"
        case n.OtherShape(shape, wanted):
            return f"shape {list(shape)}, not {list(wanted)}, and no rearrangement fits"
        case n.OneValue(value, wanted):
            return f"{value:.9g} where the reference has {wanted:.9g}"
        case n.Constant(value):
            return f"every element of the actual is {value + 0:.6g}"
        case n.Overflow(count, limit, dtype):
            return f"the reference has {counted(count, 'value')} beyond {limit:g}, the largest {dtype}"
        case n.Inherited(name, True):
            return f"it follows the near tie at '{name}', and so is not comparable"
        case n.Inherited(name):
            return f"the error at '{name}' can explain it"
        case n.Born(inputs):
            unrecorded = f", or in the code that combines {some_of(inputs, 5)}" if len(inputs) > 1 else ""
            return f"the error is born here{unrecorded}"
        case n.NearTie(scores, None):
            return f"the indices differ only among values of '{scores}' that are equal to within rounding"
        case n.NearTie(scores, position):
            first = f"they first differ at position {position}, where '{scores}' is tied to within rounding"
            return f"{first}; what follows is not comparable"
        case n.PlainValue(text):
            return text
        case n.Setting(value, wanted):
            return f"the actual has {value}, where the reference gives {wanted}"
    return None


def _of_description(note: Note) -> str | None:
    match note:
        case n.Place():
            return _place(note)
        case n.Factors():
            return _factors(note)
        case n.Temperature():
            return _temperature(note)
        case n.Signs(axis, count, size):
            return f"{count:,} of the {size:,} indices of axis {axis} have the other sign"
        case n.Counts(None, n_beyond, numel):
            return f"{n_beyond:,} of {counted(numel, 'element')} are beyond the tolerance"
        case n.Counts(n_differ, n_beyond, numel):
            beyond = f", {n_beyond:,} beyond the tolerance" if n_beyond != n_differ else ""
            return f"{n_differ:,} of {counted(numel, 'element')} differ{beyond}"
        case n.OneSign(mean):
            never = "above" if mean < 0 else "below"
            return f"the error has one sign, with a mean of {mean:.2g}: act is never {never} ref"
        case n.Growth(axis, first, last):
            span = f"from rel_l2 {first:.2g} in its first quarter to {last:.2g} in its last"
            return f"the error {'grows' if last > first else 'shrinks'} along axis {axis}, {span}"
        case n.Levels(bits):
            return f"no error is more than half a step of {bits}-bit quantisation"
        case n.AsRounding(dtype):
            return f"the error is no larger than a few roundings in {dtype}"
    return None


def _temperature(note: n.Temperature) -> str:
    sharp = _SIDES[note.sharper]
    flat = _SIDES["act" if note.sharper == "ref" else "ref"]
    if note.n_tokens is None:
        cold, hot = (f"about {round(value, 2):g}" for value in (1 / note.least, note.least))
        evidence = "over whole rows"
    else:
        cold = _outwards(1 / note.most, 1 / note.least)
        hot = _outwards(note.least, note.most)
        evidence = f"by {counted(note.n_tokens, 'token')}"
    claim = f"the {sharp} is sharper, as with a temperature on one side only"
    return f"{claim}: {cold} on the {sharp}, or {hot} on the {flat}, judged {evidence}"


def _outwards(low: float, high: float) -> str:
    """A wide range gets fewer digits."""
    steps = 100 if high - low < 0.5 else 10
    return f"{floor(steps * low) / steps:g} to {ceil(steps * high) / steps:g}"


_BEYOND_COMPARE = 1e6


def _place(place: n.Place) -> str:
    spans = " and ".join(map(_span, place.spans))
    there = ""
    if place.inside:
        values = f"the reference{_arithmetic(place.inside)}" if place.inside.scale else "zero"
        there = f", where the actual is {values}"
    if place.contrast > _BEYOND_COMPARE:
        return f"nearly all of the error lies at {spans}{there}"
    if place.contrast:
        return f"on average the error is {place.contrast:,.0f} times as large at {spans} as elsewhere{there}"
    where = f", all at {spans}{there}" if spans else ""
    elements = counted(place.numel, "element")
    kind = {"nonfinite": "NaN or inf", "beyond": "beyond the tolerance", "worse": "far worse than the rest"}
    if place.n_differ > place.count:
        which = f"{place.count:,} {'is' if place.count == 1 else 'are'} {kind[place.kind]}"
        where = f", at {list(place.element)}" if place.element else where
        return f"{place.n_differ:,} of {elements} differ; {which}{where}"
    is_nonfinite = place.kind == "nonfinite"
    if place.element:
        return f"only the element at {list(place.element)}" + (
            ", which is NaN or inf" if is_nonfinite else ""
        )
    share = f"{place.count:,} of {elements}" + (" are NaN or inf" if is_nonfinite else "")
    return share + where if where or is_nonfinite else f"only {share}"


def _span(span: n.Span) -> str:
    axis = f"axis {span.axis}"
    if span.form == "scattered":
        return f"{span.count:,} of the {span.size:,} indices of {axis}"
    if span.form == "periodic":
        offsets = span.indices[0] if len(span.indices) == 1 else list(span.indices)
        return f"position {offsets} of every {span.period} along {axis}"
    if span.form == "border":
        return f"the border of {axis} (its first {span.indices[0]} and last {span.size - span.indices[1]})"
    if span.form == "range":
        start, stop = span.indices
        return f"{start}:{stop} of {axis}" + (f" (its last {stop - start:,})" if stop == span.size else "")
    return (
        f"index {span.indices[0]} of {axis}" if span.count == 1 else f"indices {list(span.indices)} of {axis}"
    )


def _extent(low: float, high: float) -> str:
    """Give the digits that tell the ends apart."""
    digits = next((count for count in range(3, 9) if f"{low:.{count}g}" != f"{high:.{count}g}"), 3)
    return f"from {low:.{digits}g} to {high:.{digits}g}"


def _factors(fit: n.Factors) -> str:
    each = f"index of axis {fit.axis}"
    if fit.axis is None:
        each = "row" if fit.is_row else f"block of {fit.width:,} along the last axis"
    terms = [
        (words, span)
        for words, span in (("times a factor", fit.scales), ("plus an offset", fit.offsets))
        if span
    ]
    spans = " and ".join(_extent(low, high) for _, (low, high) in terms)
    change = " ".join(words for words, _ in terms)
    return f"the actual is the reference {change} for each {each}, {spans}, to within {fit.rel_l2:.2g}"


def _of_reason(note: Note, spell: Spell | None) -> str | None:
    name_of = spell or str
    match note:
        case n.BreaksPattern(expression):
            return (
                f"that breaks its pattern, which takes {(expression or 'no such step')[:_LONGEST_EXPRESSION]}"
            )
        case n.BreaksTarget(architecture, needs, None):
            required = f"requires that {worded(needs)}" if needs else "takes these values as they are"
            return f"GGUF's {architecture} {required}"
        case n.BreaksTarget(architecture, _, str() as name):
            return f"GGUF's {architecture} pairs it with '{name_of(name)}'"
        case n.ShouldBe(n.Elsewhere(name)):
            return f"it should be '{name_of(name)}'"
        case n.ShouldBe(n.PartOf(_, parts)):
            return f"it should be {_parts(parts, spell)}"
        case n.AbovePeers(typical, True):
            return f"an outlier, since its peers' typical rel_l2 is {typical:.2g}"
        case n.AbovePeers(typical):
            return f"its pattern's typical rel_l2 is {typical:.2g}"
        case n.AboveKnownGood(rel_l2):
            return f"the known-good run has rel_l2 {rel_l2:.2g}"
        case n.AboveCost(storage, rel_l2):
            return f"{storage} should cost these values about {rel_l2:.2g}"
    return None
