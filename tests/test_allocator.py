import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other C libraries are left alone")

# In a process of its own, as earlier tests have changed this one's allocator.
PROGRAM = """
import psutil
from seqlab.training.allocator import keeping_freed_memory

def held():
    return psutil.Process().memory_info().rss // 10**6

def held_after_freeing():
    blocks = [b"x" * 10**7 for _ in range(30)]
    del blocks
    return held()

start = held()
with keeping_freed_memory():
    within = held_after_freeing()
print(within - start, held() - start, held_after_freeing() - start)
"""


def test_freed_memory_is_kept_within_a_run_and_no_longer():
    within, at_the_end, later = map(int, subprocess.check_output([sys.executable, "-c", PROGRAM]).split())
    assert within > 250
    assert at_the_end < 30
    assert later < 100
