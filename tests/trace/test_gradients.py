"""The gradients of a capture follow the backward graph, and are blamed only where others bear that out."""

import copy

import pytest

import tensorql as tql

torch = pytest.importorskip("torch")
nn = torch.nn


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(16, 4)
        self.left = nn.Sequential(nn.Linear(8, 16), nn.SiLU(), nn.Linear(16, 16))
        self.right = nn.Sequential(nn.Linear(8, 16), nn.SiLU(), nn.Linear(16, 16))

    def forward(self, x):
        return self.head(self.left(x) + self.right(x))


@pytest.fixture
def db():
    torch.manual_seed(0)
    with tql.connect("store.zarr") as connection:
        yield connection


@pytest.fixture(params=[True, "final"])
def compared(request, db):
    def compared(spoil=lambda port: None, factor=1.0):
        reference = Branches()
        port = copy.deepcopy(reference)
        spoil(port)
        x = torch.randn(32, 8)
        for name, model, weight in (("ref", reference, 1.0), ("act", port, factor)):
            with db.capture(model, name, grads=request.param):
                (model(x).square().mean() * weight).backward()
        result = db.query("diff ref act select name, born")
        assert db.query("why ref act").summary["origins"] == result.summary["origins"]
        return result.summary, {row["name"]: row["born"] for row in result.rows}

    return compared


def test_each_gradient_names_the_nearest_on_the_way_from_the_loss(db, compared):
    compared()
    rows = db.query("list ref where kind = 'grad' select name, inputs").rows
    inputs = {row["name"]: row["inputs"] for row in rows}
    assert inputs["head.bias:grad"] == []
    assert (
        inputs["left.2.weight:grad"] == inputs["right.2.bias:grad"] == ["head.bias:grad", "head.weight:grad"]
    )
    assert inputs["left.0.bias:grad"] == ["left.2.bias:grad", "left.2.weight:grad"]
    assert all(set(row["inputs"]) <= set(list(inputs)[:at]) for at, row in enumerate(rows))


def test_a_wrong_activation_blames_no_parameter(compared):
    summary, born = compared(
        lambda port: port.right[1].register_full_backward_hook(lambda _, __, given: given)
    )
    assert (summary["verdict"], summary["origins"]) == ("fault", [])
    assert "in the backward pass, somewhere from 'right.2' down to 'right.0'" in summary["reason"]
    assert [name for name in sorted(born) if born[name] is not False] == [
        "right.0.bias:grad",
        "right.0.weight:grad",
    ]
    assert True not in born.values()


def test_a_gradient_that_alone_is_wrong_is_blamed_in_each_branch(compared):
    def spoil(port):
        port.left[2].weight.register_hook(torch.neg)
        port.right[0].bias.register_hook(torch.neg)

    assert sorted(compared(spoil)[0]["origins"]) == ["left.2.weight:grad", "right.0.bias:grad"]


def test_a_fault_in_the_forward_pass_is_not_born_again(compared):
    summary, _ = compared(lambda port: port.left.__setitem__(1, nn.ReLU()))
    assert summary["origins"] == ["left.1"]


def test_a_scaled_loss_blames_no_layer(db, compared):
    summary, _ = compared(factor=1.05)
    assert (summary["verdict"], summary["origins"]) == ("fault", [])
    assert "the loss or its weighting differs" in summary["reason"]
    assert not db.query("diff ref act expect not born").passed


@pytest.mark.filterwarnings("ignore:left out")
@pytest.mark.parametrize("name", ["opt", "blenderbot", "resnet"])
def test_the_noisy_gradients_of_bfloat16_are_no_fault(db, name):
    pytest.importorskip("transformers")
    from support import zoo

    reference, inputs = zoo.tiny(name)
    for run, dtype in (("ref", torch.float32), ("act", torch.bfloat16)):
        model = zoo.in_type(reference, dtype).requires_grad_()
        cast = {key: value.to(dtype) if value.is_floating_point() else value for key, value in inputs.items()}
        with db.capture(model, run, grads=True):
            output = model(**cast)[0].float()
            output.backward(torch.randn(output.shape, generator=torch.Generator().manual_seed(0)))
    assert db.query("diff ref act").summary["verdict"] in ("rounding", "undecided")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["llama", "gpt2", "opt"])
def test_micro_batches_whose_mean_losses_are_averaged(db, name, dtype):
    pytest.importorskip("transformers")
    from support import zoo

    model = zoo.tiny(name)[0].to(dtype).requires_grad_()
    ids = torch.randint(3, 128, (3, 32))
    labels = ids.masked_fill(torch.arange(32) >= torch.tensor([[32], [6], [17]]), -100)
    counts = (labels[:, 1:] >= 0).sum(1)
    for run, weights in (("whole", [1]), ("averaged", [1 / 3] * 3), ("weighted", counts / counts.sum())):
        model.zero_grad()
        with db.capture(model, run, grads="final", include="*:grad"):
            for part, wanted, weight in zip(ids.chunk(len(weights)), labels.chunk(len(weights)), weights):
                (model(part, labels=wanted).loss * weight).backward()
    for verb in ("diff", "why"):
        result = db.query(f"{verb} whole averaged")
        assert (result.summary["verdict"], result.summary["origins"]) == ("fault", [])
        assert "the loss or its weighting differs, and no layer is to blame" in " ".join(str(result).split())
        assert not result.summary.get("exceptions")
        assert db.query(f"{verb} whole weighted").summary["verdict"] in ("equal", "rounding")


def trained(db, name, model, n_parts=1, learning_rate=1e-2):
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate)
    batches = torch.randn(3, 4, 6, 8, generator=torch.Generator().manual_seed(1))
    with db.capture(model, name, grads="final", optimizer=optimizer):
        for batch in batches:
            optimizer.zero_grad()
            for part in batch.chunk(n_parts):
                (model(part).square().mean() / n_parts).backward()
            optimizer.step()


def test_updated_weights_and_later_steps_inherit_the_error_of_a_gradient(db):
    reference = Branches()
    port, faster, accumulating = (copy.deepcopy(reference) for _ in range(3))
    port.right[1].register_full_backward_hook(lambda _, __, given: given)
    trained(db, "ref", reference)
    trained(db, "act", port)
    summary = db.query("diff ref act").summary
    assert summary["origins"] == [] and "from 'right.2' down to 'right.0'" in summary["reason"]
    trained(db, "faster", faster, learning_rate=2e-2)
    assert "optimizer.0:lr" in db.query("diff ref faster").summary["origins"]
    trained(db, "accumulated", accumulating, n_parts=2)
    result = db.query("diff ref accumulated with align = true where name = 'head.weight'")
    assert [row["step"] for row in result.rows] == [0, 1, 2] and result.rows[-1]["rel_l2"] < 1e-4
    assert db.query("diff ref accumulated with align = true").summary["verdict"] != "fault"


def test_a_gradient_that_the_actual_lacks_is_not_equal(compared):
    summary, _ = compared(lambda port: port.left[2].bias.requires_grad_(False))
    assert summary["verdict"] == "undecided" and "lacks 'left.2.bias:grad'" in summary["reason"]


@pytest.mark.filterwarnings("ignore:left out")
def test_the_rows_of_experts_after_another_choice_are_no_origin(db):
    pytest.importorskip("transformers")
    from support import zoo

    reference, inputs = zoo.tiny("mixtral")
    for run, dtype in (("ref", torch.float32), ("act", torch.bfloat16)):
        with db.capture(model := zoo.in_type(reference, dtype), run):
            model(**inputs)
    summary = db.query("diff ref act").summary
    assert summary["verdict"] == "undecided" and "mlp.gate:2" in summary["reason"]
