import numpy as np
import pytest
from support.dumps import STAMP, dump_file, dump_tensor, execution_order
from support.formats import assert_reads_as, column, read_all

import tensorql as tql
from tensorql.formats.source import open_source

ONES = np.ones(2, np.float32)
AT = " [step=0, rank=0, graph=0]"


@pytest.mark.parametrize(
    ("file", "name", "kind"),
    [
        (f"Conv2D.Conv2D-op12.2.7.{STAMP}.input.1.NCHW.npy", "Conv2D.Conv2D-op12.input.1", "input"),
        (
            f"Parameter.fc.2.bias.0.0.{STAMP}.output.0.DefaultFormat.npy",
            "Parameter.fc.2.bias.output.0",
            "param",
        ),
        ("Add.Add-op4.0.0..output.0.DefaultFormat.npy", "Add.Add-op4.output.0", "output"),
        (
            f"Mul.Default_net-Net_Mul-op1.2.7.{STAMP}.output.10.ND.bfloat16.npy",
            "Mul.Default_net-Net_Mul-op1.output.10",
            "output",
        ),
        (f"Relu.Relu-op1.2.7.{STAMP}.output.0.32x256x13x13.NPY", "Relu.Relu-op1.output.0", "output"),
        (f"Add.a.1.2.3.input.0.b.4.5.{STAMP}.output.0.ND.npy", "Add.a.1.2.3.input.0.b.output.0", "output"),
    ],
)
def test_every_form_of_file_name(tmp_path, file, name, kind):
    dump_file(tmp_path, file, ONES)
    assert_reads_as(tmp_path, {name + AT: ONES})
    described = [column(tmp_path, key)[name + AT] for key in ("kind", "op", "slot")]
    assert described == [kind, name.split(".")[0], int(name.split(".")[-1])]


def test_the_old_layout_of_raw_files(tmp_path):
    (folder := tmp_path / "Net/device_1/iteration_12").mkdir(parents=True)
    ONES.tofile(folder / "Default--net-Net--Add-op4_output_0_shape_1_2_Float32_NCHW.bin")
    np.int32(5).tofile(folder / "fc1.step_output_0_shape_0_kNumberTypeInt32_DefaultFormat.bin")
    expected = {"Add.Add-op4.output.0": ONES[None], "Parameter.fc1.step.output.0": np.int32(5)}
    for path in (tmp_path, tmp_path / "Net", folder):
        assert_reads_as(path, {f"{name} [step=12, rank=1]": array for name, array in expected.items()})


def test_coordinates_come_from_the_folders_at_any_level(tmp_path):
    expected = {}
    for rank, graph, step in [(0, 0, 2), (0, 0, 10), (0, 3, 10), (11, 0, 2)]:
        dump_tensor(tmp_path, "Add.Add-op1.output.0", ONES * step + rank, rank=rank, graph=graph, step=step)
        expected[f"Add.Add-op1.output.0 [step={step}, rank={rank}, graph={graph}]"] = ONES * step + rank
    dump_tensor(tmp_path, "Parameter.data-1.output.0", ONES, step="constants")
    assert_reads_as(tmp_path, expected | {"Parameter.data-1.output.0 [rank=0, graph=0]": ONES})
    assert column(tmp_path, "kind")["Parameter.data-1.output.0 [rank=0, graph=0]"] == "constant"
    for level in ("rank_11", "rank_11/Net", "rank_11/Net/0", "rank_11/Net/0/2"):
        assert list(read_all(tmp_path / level)) == ["Add.Add-op1.output.0 [step=2, rank=11, graph=0]"]
    rows = tql.connect(tmp_path / "store").query("diff $run[rank=0, graph=0] across step", run=tmp_path).rows
    assert [(row["step"], row["max_abs"]) for row in rows] == [(10, 8)]


def test_execution_order_is_matched_forwards(tmp_path):
    scopes = ["Default/z.1-Cell/Conv2D-op9", "Default/a b/ReLU-op2"]
    names = [
        "Parameter.w.output.0",
        "Conv2D.Default_z_1-Cell_Conv2D-op9.input.2",
        "Conv2D.Default_z_1-Cell_Conv2D-op9.input.10",
        "Conv2D.Default_z_1-Cell_Conv2D-op9.output.0",
        "ReLU.ReLU-op2.output.0",
        "Abs.Abs-op7.output.0",
    ]
    for name in names:
        dump_tensor(tmp_path, name, ONES)
    before = open_source(tmp_path)
    execution_order(tmp_path, scopes)
    after = open_source(tmp_path)
    order = after.catalog.default_order
    assert (before.catalog.ordered, after.catalog.ordered) == (False, True)
    assert before.identity != after.identity
    assert after.catalog.name[order].tolist() == names
    assert after.catalog.column("node")[order].tolist() == ["w", *[scopes[0]] * 3, scopes[1], "Abs-op7"]


def test_long_names_come_from_the_mapping_file(tmp_path):
    node = "a,b" + "x" * 300
    folder = dump_file(tmp_path, "8812.npy", ONES).parent
    dump_file(tmp_path, "77.npy", ONES)
    (folder / "mapping.csv").write_text(f"8812.npy,Add.{node}.0.0.{STAMP}.output.0.ND.npy\n")
    assert_reads_as(tmp_path, {f"Add.{node}.output.0{AT}": ONES, f"Unknown.77.output.0{AT}": ONES})


def test_a_node_dumped_in_a_loop_keeps_every_value(tmp_path):
    for stamp in (9, 10, 8):
        dump_tensor(tmp_path, "Add.Add-op1.output.0", ONES * stamp, stamp)
    expected = {
        f"Add.Add-op1.output.0{age}{AT}": ONES * stamp for age, stamp in (("", 10), ("@1", 9), ("@2", 8))
    }
    assert_reads_as(tmp_path, expected)


def test_stray_files_change_nothing(tmp_path):
    folder = dump_tensor(tmp_path, "Add.Add-op1.output.0", ONES).parent
    for level in (tmp_path, *folder.parents[:3], folder):
        for name in (
            ".DS_Store",
            "notes.txt",
            "Add.Add-op1.json",
            "statistic.csv",
            "._Add.x.0.0.1.output.0.ND.npy",
        ):
            (level / name).write_text("x")
        (level / "backup" / "old").mkdir(parents=True)
    assert_reads_as(tmp_path, {f"Add.Add-op1.output.0{AT}": ONES})
    assert not open_source(tmp_path).warnings
    np.save(folder / "mine.npy", ONES)
    assert "'mine.npy'" in open_source(tmp_path).warnings[0]


def test_files_that_cannot_be_read_are_unchecked(tmp_path):
    dump_tensor(tmp_path, "A.empty.output.0", ONES).write_bytes(b"")
    cut = dump_tensor(tmp_path, "B.cut.output.0", ONES)
    cut.write_bytes(cut.read_bytes()[:-1])
    (cut.parent / f"C.Default_C-op1.2.7.{STAMP}").write_bytes(b"protobuf")
    dump_tensor(tmp_path, "D.good.output.0", ONES)
    assert [row["status"] for row in tql.diff(tmp_path, tmp_path).rows] == ["unchecked"] * 3 + ["equal"]


def test_a_dump_of_statistics_and_two_networks_are_explained(tmp_path):
    (folder := tmp_path / "rank_0/Net/0/0").mkdir(parents=True)
    (folder / "statistic.csv").write_text("Op Type,Op Name\n")
    with pytest.raises(tql.TensorQLError, match="statistics alone"):
        open_source(tmp_path)
    for net in ("Net", "Other"):
        dump_tensor(tmp_path, "Add.Add-op1.output.0", ONES, net=net)
    with pytest.raises(tql.TensorQLError, match="name one network's folder"):
        open_source(tmp_path)


def test_rank_folders_of_ordinary_files_are_not_a_dump(tmp_path):
    dump_file(tmp_path, "w.npy", ONES)
    assert list(read_all(tmp_path)) == ["rank_0.Net.0.0.w"]
