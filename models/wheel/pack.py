"""Adds to the wheel the program that PIPELINE_MODELS names, and a note of what it links."""

import json
import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

FROM_PYTORCH = ("libtorch", "libc10", "libcudart", "libnvrtc")


class Pack(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if "PIPELINE_MODELS" not in os.environ:
            raise SystemExit("this wheel is built by scripts/build-wheels")
        self.folder = tempfile.TemporaryDirectory()
        program, links = Path(self.folder.name, "program"), Path(self.folder.name, "links.json")
        shutil.copy(os.environ["PIPELINE_MODELS"], program)
        # Its search path is that of the machine which built it. The launcher gives it another.
        subprocess.run(["patchelf", "--remove-rpath", program], check=True)
        needed = subprocess.check_output(["patchelf", "--print-needed", program], text=True).split()
        [torch] = self.metadata.core.dependencies
        libraries = [name for name in needed if name.startswith(FROM_PYTORCH)]
        links.write_text(json.dumps({"torch": torch.split("==")[1], "libraries": libraries}))

        for file in (program, links):
            build_data["force_include"][str(file)] = f"pipeline_models/{file.name}"
        build_data["extra_metadata"][str(Path(self.root).parent / "LICENSE")] = "LICENSE"
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{sysconfig.get_platform().replace('-', '_')}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.folder.cleanup()
