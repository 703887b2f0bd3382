import json
import subprocess
import sys
from pathlib import Path

SOAK = Path(__file__).parents[2] / "benchmarks/soak.py"
# The soak on a core that retries any write.
RECKLESS = """
import runpy, sys
from sureloop.gate import execute
from sureloop.journal import call
call.MOVES["retry a write"] = call.MOVES["retry"]
execute.Execution.may_retry = lambda self: True
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def soak(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


def test_a_short_soak(store):
    store = f"{store}?lease=1" if "://" in store else store
    code, figures = soak(SOAK, "--kills=40", "--workers=3", f"--store={store}")
    assert code == 0, figures


def test_the_soak_notices_a_write_that_runs_twice():
    # Where a kill lands is up to chance, so a soak may have to be longer to meet one.
    for kills in (20, 100, 500):
        code, figures = soak("-c", RECKLESS, SOAK, f"--kills={kills}", "--workers=3")
        if figures["duplicate_effects"]:
            break
    assert figures["duplicate_effects"] > 0
    assert code == 1
