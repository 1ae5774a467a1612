"""``python -m benchmarks.jobs MODULE:FUNCTION CALLS RESULT``: make each call, and write what the last one measured."""

import json
import sys
from pathlib import Path
from pkgutil import resolve_name

from benchmarks.jobs import Stopwatch

name, calls, result = sys.argv[1:]
job, watch = resolve_name(f"benchmarks.jobs.{name}"), Stopwatch()
for arguments in json.loads(calls):
    facts = job(watch, **arguments)
Path(result).write_text(json.dumps({**watch.reading, "facts": facts}))
