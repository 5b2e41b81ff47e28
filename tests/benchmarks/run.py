"""TensorQL against its peers and against the read floor, as ratios from interleaved runs.

    python tests/benchmarks/run.py [SECTION ...]

It exits 1 if a target is missed. The `huge` section writes 32 GiB.
"""

import argparse
import json
import operator
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from tempfile import TemporaryDirectory

from harness import TENSORQL, evict, interleaved, script, warm

FILES = ("ref.safetensors", "act.safetensors")
TWO_GIB = {
    "bfloat16": "32x4096x8192",
    "float16": "32x4096x8192",
    "float32": "16x4096x8192",
    "float64": "8x4096x8192",
}
CLOSE = "diff of close tensors"
EQUAL = "diff of equal tensors"
missed = []


def tensorql(statement="diff $ref $act", ref=FILES[0], act=FILES[1]):
    return [
        *TENSORQL,
        "--format",
        "csv",
        "--quiet",
        "-c",
        statement.replace("$ref", f"'{ref}'").replace("$act", f"'{act}'"),
    ]


def peer(name):
    return script("peers.py", name, *FILES)


def make(*arguments):
    subprocess.run(script("inputs.py", *arguments), check=True)


def row(what, value, target="", detail=""):
    """`target` is like `<= 2.5`."""
    if target and not {"<=": operator.le, ">=": operator.ge}[target[:2]](value, float(target[2:])):
        missed.append(what)
    figure = f"{value:.0f}" if value >= 100 else f"{value:.2f}"
    print(f"  {what:46}{figure:>7}  {target:8}{'MISSED' * (what in missed):7}{detail}", flush=True)


def ratio(costs, top, bottom, target=""):
    times = f"{costs[top].seconds:.2f} s, {costs[top].peak_mib:.0f} MiB; {costs[bottom].seconds:.2f} s"
    row(f"{top} / {bottom}", costs[top].seconds / costs[bottom].seconds, target, times)


def peak(costs, name, target=""):
    row(f"{name}, peak RSS in MiB", costs[name].peak_mib, target)


def warm_seconds(rounds, *works):
    os.sync()
    return json.loads(subprocess.check_output(script("warm.py", rounds, *works)).splitlines()[-1])


def warm_ratio(seconds, top, bottom, target="", prefix=""):
    times = f"{seconds[top]:.2f} s; {seconds[bottom]:.2f} s"
    row(f"{prefix}{top} / {bottom}", seconds[top] / seconds[bottom], target, times)


def peers(rounds):
    """two 2 GiB bfloat16 files in place, in a warm process"""
    make("pair", "bfloat16", TWO_GIB["bfloat16"])
    make("close", "bfloat16")
    targets = {"compiled_float32": ">= 1.3", "compiled_float64": ">= 3", "torch_in_blocks": ""}
    seconds = warm_seconds(3 * rounds, "diff", CLOSE, *targets)
    for name, target in targets.items():
        for ours in ("diff", CLOSE):
            warm_ratio(seconds, name, ours, target)


def processes(rounds):
    """the same files, as whole processes"""
    make("pair", "bfloat16", TWO_GIB["bfloat16"])
    targets = {"compiled_float32": "", "compiled_float64": "", "torch_in_blocks": ">= 3"}
    costs = interleaved({"diff": tensorql(), **{name: peer(name) for name in targets}}, rounds)
    for name, target in targets.items():
        ratio(costs, name, "diff", target)
    peak(costs, "diff", "<= 300")


def first(rounds):
    """the first diff of those files after an install, which finds no bytecode and no cache"""
    make("pair", "bfloat16", TWO_GIB["bfloat16"])
    package = os.path.dirname(find_spec("tensorql").origin)
    installed = ["env", "PYTHONPATH=site", f"XDG_CACHE_HOME={os.getcwd()}/site/cache", *tensorql()]
    commands = {"first": installed, "later": list(installed)}

    def before(command):
        warm(command)
        if command is commands["first"]:
            shutil.rmtree("site", ignore_errors=True)
            shutil.copytree(package, "site/tensorql", ignore=shutil.ignore_patterns("__pycache__"))
            shutil.copytree(f"{package}/../grammar", "site/grammar")

    ratio(interleaved(commands, rounds, before), "first", "later", "<= 2.5")


def metrics(rounds):
    """other statements on those files, in a warm process"""
    make("pair", "bfloat16", TWO_GIB["bfloat16"])
    targets = {
        **dict.fromkeys(("diff", "n_mismatch", "worst"), ""),
        **dict.fromkeys(("max_row_rel_l2", "top1"), "<= 3"),
        **dict.fromkeys(("quantile_abs", "per axis 0", "per axis -1", "hist", "heatmap", "x * 2"), "<= 5"),
        "select *": "<= 6",
        "why": "<= 8",
        "kl": "<= 9",
    }
    seconds = warm_seconds(rounds, "read_floor", *targets)
    for name, target in targets.items():
        warm_ratio(seconds, name, "read_floor", target)


def scripts(rounds):
    """the same files, against scripts that hold whole tensors"""
    make("pair", "bfloat16", TWO_GIB["bfloat16"])
    names = ("torch_per_tensor", "torch_assert_close", "numpy_loop")
    costs = interleaved({"diff": tensorql(), **{name: peer(name) for name in names}}, rounds)
    for name in names:
        ratio(costs, name, "diff")


def floor(rounds):
    """the scan of two 2 GiB files, in a warm process"""
    for dtype, target in (
        ("bfloat16", "<= 1.4"),
        ("float16", "<= 2.5"),
        ("float32", "<= 1.7"),
        ("float64", ""),
    ):
        make("pair", dtype, TWO_GIB[dtype])
        make("close", dtype)
        shutil.copy(FILES[0], "copy.safetensors")
        seconds = warm_seconds(3 * rounds, "read_floor", "diff", CLOSE, EQUAL)
        for name in ("diff", CLOSE, EQUAL):
            own = "<= 1.3" if (name, dtype) == (EQUAL, "bfloat16") else target
            warm_ratio(seconds, name, "read_floor", own, f"{dtype} ")


def model(rounds):
    """SmolLM2-135M against its Instruct version"""
    make("smollm2")
    commands = {"diff": tensorql(), "why": tensorql("why $ref $act"), "polygraphy": peer("polygraphy")}
    if shutil.which("h5diff"):
        commands["h5diff"] = ["h5diff", "ref.h5", "act.h5"]
    costs = interleaved(commands, rounds, codes=(0, 1))
    ratio(costs, "polygraphy", "diff", ">= 25")
    ratio(costs, "h5diff", "diff") if "h5diff" in costs else print("  h5diff is not installed")
    ratio(costs, "why", "diff", "<= 5")


def formats(rounds):
    """two 2 GiB files of other formats"""
    make("pair", "bfloat16", TWO_GIB["bfloat16"])
    make("as_pt", "ref", "act")
    make("as_gguf", "ref")
    make("as_gguf", "act")
    endings = ("safetensors", "pt", "BF16.gguf", "Q8_0.gguf")
    costs = interleaved({end: tensorql(ref=f"ref.{end}", act=f"act.{end}") for end in endings}, rounds)
    for end in endings[1:]:
        ratio(costs, end, "safetensors", "<= 1.3" if end == "pt" else "")
        peak(costs, end, "<= 400")


def transposed(rounds):
    """one 2 GiB bfloat16 tensor, through a view"""
    make("pair", "bfloat16", "1x32768x32768")
    view = tensorql("diff $ref ($act | map '*' to transpose(x))")
    costs = interleaved({"plain": tensorql(), "transposed": view}, rounds)
    ratio(costs, "transposed", "plain", "<= 4")
    peak(costs, "transposed", "<= 400")


def many(rounds):
    """tensors of 1 KiB"""
    make("pair", "float32", "1000000x16x16")
    for name in FILES:
        os.rename(name, f"more.{name}")
    make("pair", "float32", "100000x16x16")
    more = tensorql(ref=f"more.{FILES[0]}", act=f"more.{FILES[1]}")
    costs = interleaved({"100,000": tensorql(), "1,000,000": more, "numpy_loop": peer("numpy_loop")}, rounds)
    ratio(costs, "numpy_loop", "100,000", ">= 1")
    ratio(costs, "1,000,000", "100,000", "<= 12")


def huge(rounds):
    """two 16 GiB bfloat16 files, each with one 8 GiB tensor, read cold"""
    make("pair", "bfloat16", TWO_GIB["bfloat16"])
    small = interleaved({"diff": tensorql()}, rounds)["diff"]
    make("pair", "bfloat16", "1x65536x65536", "128x4096x8192")
    commands = {"diff": tensorql(), "read floor": peer("read_floor")}
    costs = interleaved(commands, rounds, before=lambda _: evict(*FILES), warm_up=False)
    ratio(costs, "diff", "read floor", "<= 1.3")
    row("peak RSS / that of the 2 GiB pair", costs["diff"].peak_mib / small.peak_mib, "<= 1.2")


def elsewhere(name, description):
    def section(rounds):
        if subprocess.run(script(name)).returncode:
            missed.append(name)

    section.__doc__ = description
    return section


SECTIONS = {
    **{run.__name__: run for run in (peers, processes, scripts, floor, metrics, first)},
    **{run.__name__: run for run in (model, formats, transposed, many, huge)},
    "quantized": elsewhere("quantized.py", "a 2 GiB bfloat16 model against its quantised forms"),
    "ingest": elsewhere("ingest.py", "ingest of 2 GiB against cp and sync"),
    "sharing": elsewhere("sharing.py", "the disk that unchanged tensors take"),
    "startup": elsewhere("startup.py", "start-up against importing numpy"),
    "capture": elsewhere("capture_memory.py", "capture of 4 GiB of activations"),
    "views": elsewhere("view_growth.py", "ten times as many steps and tensors in a view"),
    "memory": elsewhere("memory.py", "peak RSS under a budget, and CPU time for ten times the input"),
    "causes": elsewhere("why_accuracy.py", "why, on faults planted in real weights"),
    "ports": elsewhere("locate_accuracy.py", "locate, on sound and mutated ports of 35 models"),
    "backward": elsewhere("locate_backward.py", "locate, on faults in the backward pass"),
    "invariance": elsewhere("invariance_accuracy.py", "invariance, on sound and broken decoders"),
    "decoding": elsewhere("invariance_cost.py", "invariance against its own runs"),
    "temperature": elsewhere("temperature_accuracy.py", "why, on log-probabilities at another temperature"),
    "impact": elsewhere("impact_accuracy.py", "impact, against changing each tensor of real models"),
    "recipe": elsewhere("impact_recipe.py", "a recipe for llama-quantize, against Q4_K_M"),
    "shares": elsewhere("impact_cost.py", "impact against a forward and a backward pass"),
    "jax": elsewhere("locate_jax.py", "locate, on a JAX port of SmolLM2"),
    "engines": elsewhere("locate_engines.py", "locate, on llama.cpp and mlx-lm"),
    "locate": elsewhere("locate_cost.py", "locate against one forward pass"),
    "conversions": elsewhere("why_conversions.py", "why, on whole conversions of three real models"),
    "gguf": elsewhere("why_gguf.py", "why and diff --align, on llama.cpp's own conversions"),
    "why": elsewhere(
        "why_speed.py", "why on converted and quantised models, and on ten times as many tensors"
    ),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)}; all by default"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", help="where to write the inputs")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"unknown section: {', '.join(unknown)}")
    home = os.getcwd()
    for name in options.sections or SECTIONS:
        print(f"{name}: {SECTIONS[name].__doc__}", flush=True)
        with TemporaryDirectory(dir=options.folder) as folder:
            os.chdir(folder)
            SECTIONS[name](options.rounds)
            os.chdir(home)
    print(f"missed: {'; '.join(missed)}" if missed else "every target is met")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
