"""The import-linter contracts that keep each part's modules to itself."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from grimp import ImportGraph
from importlinter import Contract, ContractCheck, fields, output

SOURCE = Path(__file__).parents[1] / "src"


class _ByLine(Contract):
    def render_broken_contract(self, check: ContractCheck) -> None:
        for line in check.metadata["broken"]:
            output.print_error(line, bold=False)


class Parts(_ByLine):
    """No part reaches into another, and only `native_importers` import the extension module."""

    native_importers = fields.SetField(subfield=fields.StringField())

    def check(self, graph: ImportGraph, verbose: bool) -> ContractCheck:
        broken = []
        for importer in sorted(graph.modules):
            part = importer.split(".")[1:2]
            for imported in graph.find_modules_directly_imported_by(importer):
                inside = imported.split(".")[1:2] != part and imported.count(".") > 1
                for line in graph.get_import_details(importer=importer, imported=imported):
                    # The graph has no extension modules, so only the text shows this one.
                    native = re.search(r"\b_native\b", line["line_contents"])
                    if inside or (native and not set(part) & self.native_importers):
                        broken.append(f"{importer}:{line['line_number']}: {line['line_contents']}")
        return ContractCheck(kept=not broken, metadata={"broken": broken})


class PublicNames(_ByLine):
    """From the rest of softub, `package` imports only public modules and their `__all__`."""

    package = fields.StringField()
    allowed = fields.SetField(subfield=fields.StringField())

    def check(self, graph: ImportGraph, verbose: bool) -> ContractCheck:
        # It reads the files, since the graph lacks names, and folders that are not packages.
        broken = [
            f"{path.relative_to(SOURCE)}:{line}: {name}"
            for path in sorted(SOURCE.joinpath(*self.package.split(".")).rglob("*.py"))
            for line, name in _imported(path)
            if name.split(".")[0] == "softub"
            and not f"{name}.".startswith(f"{self.package}.")
            and name not in self.allowed
            and not _is_public(name)
        ]
        return ContractCheck(kept=not broken, metadata={"broken": broken})


def _imported(path: Path) -> Iterator[tuple[int, str]]:
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((node.lineno, module + alias.name) for alias in node.names)


def _is_public(name: str) -> bool:
    path = SOURCE.joinpath(*name.split("."))
    if "._" in name:
        return False
    if path.is_dir():
        return True
    package = path.with_name("__init__.py")
    listed = package.exists() and re.search(r"__all__ = \[[^]]*", package.read_text())
    return bool(listed) and f'"{path.name}"' in listed[0]
