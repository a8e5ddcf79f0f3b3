"""Builds the wheel: new_project.py, and the template as one archive, so that `model` or `utils` is never importable."""

import runpy
import tempfile
import zipfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface


class ExtrasHook(MetadataHookInterface):
    def update(self, metadata: dict[str, object]) -> None:
        """Gather the extras from the folders, so that no list names them."""
        script = runpy.run_path(str(Path(self.root) / "new_project.py"))
        metadata["optional-dependencies"] = script["template_extras"]()


class TemplateHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, dict[str, str]]) -> None:
        script = runpy.run_path(str(Path(self.root) / "new_project.py"))
        self.scratch = tempfile.TemporaryDirectory()
        with zipfile.ZipFile(path := Path(self.scratch.name) / script["ARCHIVE"], "w") as archive:
            for name, content in script["template_files"]().items():
                archive.writestr(zipfile.ZipInfo(name), content)
        build_data["force_include"][str(path)] = f"firelighter/{path.name}"

    def finalize(self, version: str, build_data: dict[str, object], artifact_path: str) -> None:
        self.scratch.cleanup()
