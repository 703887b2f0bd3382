"""Where Sureloop's CPU goes in one of the jobs of compare.py: `layers.py JOB`.

The event loop's thread is sampled. A sample counts for the innermost frame that is Sureloop's or
aiohttp's, so a layer's share includes the time of the libraries that it calls.
"""

import asyncio
import contextlib
import re
import signal
import sys
import tempfile
import time
from collections import Counter

import contenders
from compare import JOBS, serving

LAYER = re.compile(r"/sureloop/(stores|journal|gate|tools|runtime|models)/|/(aiohttp)/")
SAMPLE_SECONDS = 0.0005
TIMES = 15  # The job is made this much longer, so that there are enough samples.


def layer_of(frame):
    if frame.f_code.co_name == "select":
        return "waiting"
    while frame:
        if found := LAYER.search(frame.f_code.co_filename):
            return found[1] or found[2]
        frame = frame.f_back
    return "the event loop, and the rest"


async def shares(url, job):
    await contenders.measure(contenders.sureloop, url, **job)  # Imports are not to be sampled.
    samples = Counter()
    signal.signal(signal.SIGALRM, lambda _, frame: samples.update([layer_of(frame)]))
    signal.setitimer(signal.ITIMER_REAL, SAMPLE_SECONDS, SAMPLE_SECONDS)
    whole, own = time.process_time(), time.thread_time()
    with contextlib.chdir(tempfile.mkdtemp(dir=".")):
        more = job | {"runs": job.get("runs", 1) * TIMES}
        await contenders.measure(contenders.sureloop, url, **more)
    on_loop = (time.thread_time() - own) / (time.process_time() - whole)
    signal.setitimer(signal.ITIMER_REAL, 0)
    del samples["waiting"]
    layers = {name: on_loop * count / samples.total() for name, count in samples.most_common()}
    return layers | {"other threads": 1 - on_loop}


if __name__ == "__main__":
    with serving() as url, tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name, share in asyncio.run(shares(url, JOBS[sys.argv[1]])).items():
            print(f"| {name} | {share:.0%} |")
