"""Debian's Chromium, which is installed if this machine has none."""

import os
import shutil
import subprocess

# Without these it calls its maker at every start.
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def chromium():
    if not (os.environ.get("MOORAGE_CHROMIUM") or shutil.which("chromium")):
        apt = [*([] if os.geteuid() == 0 else ["sudo", "--non-interactive"]), "apt-get", "--quiet", "--yes"]
        for words in (["update"], ["install", "--no-install-recommends", "chromium"]):
            done = subprocess.run(
                [*apt, *words], capture_output=True, text=True, env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
            )
        assert done.returncode == 0, f"Install Chromium, or name one in MOORAGE_CHROMIUM. {done.stderr}"
    return os.environ.get("MOORAGE_CHROMIUM") or shutil.which("chromium")
