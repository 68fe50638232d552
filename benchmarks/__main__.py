"""Run each benchmark in a process of its own, so that none inherits another's threads or memory."""

import subprocess
import sys
from pathlib import Path

from workbench.errors import one_of

topics = sorted(
    path.stem
    for path in Path(__file__).parent.glob("[!_]*.py")
    if "\ndef run(" in path.read_text(encoding="utf-8")
)
failures = 0
for topic in [one_of("benchmark", name, topics) for name in sys.argv[1:]] or topics:
    print(f"\n### {topic}\n", flush=True)
    failures += subprocess.call([sys.executable, "-m", f"benchmarks.{topic}"]) != 0
sys.exit(failures)
