import sys

from support.terminal import ENTER, Terminal

SCRIPT = """
import numpy as np, tensorql as tql
waits = [input]
def port(x):
    if waits:
        waits.pop()()
    return x
print("verdict:", tql.locate(lambda x: x, port, np.ones(3)).summary["verdict"])
input()
"""


def test_a_terminal_shows_the_run_in_hand_and_then_clears_it():
    terminal = Terminal("-c", SCRIPT, command=[sys.executable])
    terminal.wait_until(lambda: "recording the port" in terminal.text)
    terminal.type(ENTER, shows="verdict: equal")
    assert terminal.text.splitlines()[-1] == "verdict: equal"
    terminal.process.send(ENTER)
    assert terminal.exit_code() == 0
