#!/usr/bin/env python3
"""Fails if the files of any crate import each other in a circle. Re-exports count as what they point to.

It reads `super::` as the file's parent, so a module inside a file must name that file's items from `crate::`.
"""

import re
import subprocess
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

Module = tuple[str, ...]

NOT_CODE = re.compile(r'//.*|r#"(?s:.*?)"#|\'"\'|"(?:\\(?s:.)|[^"\\])*"')
UNIT_TESTS = re.compile(r"#\[cfg\(test\)\]\s*mod \w+ \{(?s:.*)")
USE = re.compile(r"(pub(?:\([^)]*\))? )?use ([^;]+);")
PATH = re.compile(r"(?<![\w:])\w+(?:::\w+)+")


def expand(tree: str) -> Iterator[str]:
    """Gives each path of a `use`, without its braces."""
    group = re.search(r"([\w:]*)\{([^{}]*)\}", tree)
    if not group:
        yield from (path.strip().removesuffix("::self") for path in tree.split(",") if path.strip())
        return
    paths = ",".join(group[1] + item.strip() for item in group[2].split(",") if item.strip())
    yield from expand(tree[: group.start()] + paths + tree[group.end() :])


class Crate:
    def __init__(self, source: Path) -> None:
        self.files: dict[Module, Path] = {}
        for file in source.rglob("*.rs"):
            parts = file.relative_to(source).with_suffix("").parts
            if parts != ("main",) or not (source / "lib.rs").exists():
                self.files[parts[:-1] if parts[-1] in ("lib", "main", "mod") else parts] = file
        self.imports: dict[Module, list[str]] = {module: [] for module in self.files}
        self.exports: dict[Module, str] = {}
        for module, file in self.files.items():
            code = UNIT_TESTS.sub("", NOT_CODE.sub("", file.read_text()))
            for is_public, tree in USE.findall(code):
                for item in expand(tree):
                    path, _, alias = item.partition(" as ")
                    name = alias or path.split("::")[-1]
                    self.exports[(*module, name)] = path
                    if not is_public or re.search(rf"\b{re.escape(name)}\b(?!;)", USE.sub("", code)):
                        self.imports[module].append(path)
            self.imports[module] += PATH.findall(USE.sub("", code))

    def resolve(self, module: Module, path: str) -> Module | None:
        """Finds the file that defines an item, unless another crate does."""
        names = path.split("::")
        if names[0] not in ("crate", "self", "super") and (*module, names[0]) not in self.files:
            return None
        for name in names:
            if name in ("crate", "super"):
                module = module[:-1] if name == "super" else ()
            elif (*module, name) in self.files:
                module = (*module, name)
            elif (*module, name) in self.exports and name != "*":
                return self.resolve(module, self.exports[(*module, name)])
            elif name != "self":
                break
        return module

    def cycle(self) -> list[Module]:
        graph = {
            module: {found for path in paths if (found := self.resolve(module, path)) not in (None, module)}
            for module, paths in self.imports.items()
        }
        try:
            TopologicalSorter(graph).prepare()
        except CycleError as error:
            return list(reversed(error.args[1]))
        return []


def main() -> int:
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    manifests = subprocess.check_output([*listing, "*/Cargo.toml", ":!tests", ":!fuzz"], text=True).split()
    status = 0
    for folder in sys.argv[1:] or [str(Path(manifest).parent) for manifest in manifests]:
        crate = Crate(Path(folder, "src"))
        if cycle := crate.cycle():
            print("a cycle of imports:", " -> ".join(str(crate.files[module]) for module in cycle))
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
