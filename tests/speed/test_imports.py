"""Importing torch costs seconds and hundreds of MiB, so only code that trains with it may."""

import subprocess
import sys

SCRIPT = """
import importlib, pkgutil, sys
sys.modules["torch"] = None
for package in map(importlib.import_module, ("chargefed", "csp_server", "cs_client")):
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        if not module.name.endswith("__main__") and ".migrations." not in module.name:
            try:
                importlib.import_module(module.name)
            except ModuleNotFoundError as error:
                if error.name == "torch":
                    print(module.name)
"""


def test_only_the_optimizer_and_the_guard_import_torch():
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True)
    assert set(output.split()) == {
        "chargefed.forecasting.ssgd",
        "cs_client.guard.detection.networks",
    }
