"""An import-linter contract: from outside a package, import only the package itself, and so only what it exports."""

from importlinter import Contract, ContractCheck, output


class ExportsOnly(Contract):
    def check(self, graph, verbose):
        reaching = [
            (importer, imported)
            for importer in sorted(graph.modules)
            for imported in sorted(graph.find_modules_directly_imported_by(importer))
            if not f"{importer}.".startswith(f"{imported.rpartition('.')[0]}.".lstrip("."))
        ]
        return ContractCheck(kept=not reaching, metadata={"reaching": reaching})

    def render_broken_contract(self, check):
        for importer, imported in check.metadata["reaching"]:
            package = imported.rpartition(".")[0]
            output.print_error(f"{importer} imports {imported}. Export the name from {package}, and import it there.")
