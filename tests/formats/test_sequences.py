"""Sequences of different lengths are a tensor each, whatever holds them."""

import pickle

import numpy as np
import pytest

import tensorql as tql

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


def objects(sequences):
    array = np.empty(len(sequences), object)
    for at, sequence in enumerate(sequences):
        array[at] = sequence
    return array


def lists(sequences):
    return [each.tolist() for each in sequences]


def tensors(sequences):
    return [torch.tensor(each) for each in sequences]


def jagged_with_holes(sequences):
    padded = torch.nn.utils.rnn.pad_sequence(tensors(sequences), batch_first=True, padding_value=torch.nan)
    lengths = torch.tensor([len(each) for each in sequences])
    return torch.nested.narrow(padded, 1, torch.zeros_like(lengths), lengths, layout=torch.jagged)


HOLDERS = {
    "lists": lists,
    "arrays": list,
    "tensors": tensors,
    "objects": objects,
    "objects of lists": lambda sequences: objects(lists(sequences)),
    "jagged": lambda sequences: torch.nested.nested_tensor(tensors(sequences), layout=torch.jagged),
    "jagged with holes": jagged_with_holes,
    "nested": lambda sequences: torch.nested.nested_tensor(tensors(sequences)),
}
FORMS = [(holder, way) for holder in HOLDERS for way in ("live", "zip")]
FORMS += [("lists", "legacy"), ("objects", "npz"), ("objects of lists", "npz")]


def source(sequences, holder, way, folder):
    content = {"logprobs": HOLDERS[holder](sequences)}
    if way == "live":
        return content
    path = folder / ("saved.npz" if way == "npz" else "saved.pt")
    if way == "npz":
        np.savez(path, **content)
    else:
        torch.save(content, path, _use_new_zipfile_serialization=way == "zip")
    return path


def sides(lengths):
    random = np.random.default_rng(0)
    return ([-random.random(length) for length in lengths] for _ in range(2))


def k3(ref, act):
    return np.mean(np.expm1(act - ref) - (act - ref)) if len(ref) else 0


@pytest.mark.parametrize("lengths", [(3, 7, 0, 1), (4, 4, 4)])
@pytest.mark.parametrize(("holder", "way"), FORMS)
def test_a_figure_for_each_sequence_and_one_for_all_tokens(holder, way, lengths, tmp_path):
    ref, act = sides(lengths)
    pair = source(ref, holder, way, tmp_path), {"logprobs": act}
    result = tql.diff(*pair, select="name, k3")
    assert [row["name"] for row in result.rows] == [f"logprobs.{at}" for at in range(len(lengths))]
    assert [row["k3"] for row in result.rows] == pytest.approx(list(map(k3, ref, act)))
    [pooled] = tql.diff(*pair, group_by="()", select="k3").rows
    assert pooled["k3"] == pytest.approx(k3(np.concatenate(ref), np.concatenate(act)))
    assert tql.diff(*pair, expect="k3 < 1", strict=True).passed


@pytest.mark.parametrize("lengths", [(4, 3, 4), (4, 0, 4), (4, 4, 4)])
@pytest.mark.parametrize(("holder", "way"), FORMS)
def test_a_sequence_of_another_length_never_passes(holder, way, lengths, tmp_path):
    ours = source([np.full(length, -1.0) for length in lengths], holder, way, tmp_path)
    theirs = {"logprobs": [[-1.0] * length for length in (4, 5, 4)]}
    for pair in ((ours, theirs), (theirs, ours)):
        assert [row["status"] for row in tql.diff(*pair).rows] == ["equal", "shape", "equal"]
        assert tql.diff(*pair, group_by="()", expect="k3 < 1", allow="missing, extra").passed is False


def test_sequences_by_request_id_and_without_a_key(tmp_path):
    ref, act = sides((2, 0, 2000))
    for content, live in (
        (dict(zip("abc", lists(ref))), dict(zip("cba", lists(act[::-1])))),
        (lists(ref), act),
    ):
        torch.save(content, tmp_path / "saved.pt")
        found = [row["k3"] for row in tql.diff(tmp_path / "saved.pt", live, select="k3").rows]
        assert found == pytest.approx(list(map(k3, ref, act)))


def test_equally_long_lists_are_a_matrix_unless_the_other_side_has_sequences():
    rows = [[1.0, 2.0], [3.0, 4.0]]
    assert [row["name"] for row in tql.diff(rows, np.array(rows)).rows] == ["tensor"]
    assert tql.diff(rows, list(np.array(rows)), expect="bitwise").passed
    assert tql.diff(np.array(rows), list(np.array(rows)), expect="bitwise").passed is False


def test_the_lists_in_a_checkpoint_stay_plain_values(tmp_path):
    content = {
        "w": torch.ones(2),
        "rates": [0.1],
        "sizes": [[1, 2], [3]],
        "config": {"anchors": [[0.5], [1.5]]},
    }
    torch.save(content, tmp_path / "saved.pt")
    assert [row["name"] for row in tql.diff(tmp_path / "saved.pt", {"w": torch.ones(2)}).rows] == ["w"]


def test_a_jagged_tensor_with_more_axes(tmp_path):
    parts = [torch.randn(length, 3) for length in (2, 5)]
    nested = torch.nested.nested_tensor(parts, layout=torch.jagged).transpose(1, 2)
    torch.save({"x": nested}, tmp_path / "saved.pt")
    for held in ({"x": nested}, tmp_path / "saved.pt"):
        assert tql.diff(held, {"x": [part.T for part in parts]}, expect="bitwise").passed


def test_offsets_beyond_the_values_are_an_error(tmp_path):
    nested = torch.nested.nested_tensor_from_jagged(torch.ones(4), torch.tensor([0, 2, 9]))
    torch.save({"x": nested}, tmp_path / "saved.pt")
    with pytest.raises(tql.TensorQLError, match="'x' is damaged"):
        tql.diff(tmp_path / "saved.pt", {})


def test_a_list_that_a_pickle_repeats_is_converted_once():
    from tensorql.formats.pytorch.sequences import with_listed_sequences

    marked = with_listed_sequences(pickle.loads(pickle.dumps([[0.5] * 10] * 5)))
    assert len({id(call.arguments[0]) for call in marked}) == 1
