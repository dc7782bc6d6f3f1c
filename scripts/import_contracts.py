"""The import-linter contract that keeps each part's modules to itself."""

import re

from grimp import ImportGraph
from importlinter import Contract, ContractCheck, fields, output


class Parts(Contract):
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

    def render_broken_contract(self, check: ContractCheck) -> None:
        for line in check.metadata["broken"]:
            output.print_error(line, bold=False)
