"""seethru sends no telemetry and stores no identifier."""

import os
import subprocess
import sys

# The finder stops the process at the import, so that a regression does not itself send telemetry.
SCRIPT = """
import os, sys
import numpy as np

class ImportRecorder:
    def find_spec(self, name, path=None, target=None):
        if name == "onnxruntime":
            print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
            os._exit(0)

sys.meta_path.insert(0, ImportRecorder())
import seethru
seethru.clear(seethru.simulation.glass_photos().photos[:2, ::4, ::4], capture="flash")
"""


def test_onnxruntime_telemetry_is_disabled_before_import():
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "0"}
    process = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True)
    assert process.stdout.strip() == "1", process.stderr
