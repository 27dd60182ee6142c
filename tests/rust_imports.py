"""Reads from a crate's source which of its modules use which. Test code is left out."""

import graphlib
import re
from collections import defaultdict

NOT_CODE = re.compile(
    r"""//[^\n]*  |  /\*.*?\*/
    |  \b[bc]?r(\#*)".*?"\1  |  "(?:\\.|[^"\\])*"  |  '(?:\\.|[^'\\])'""",
    re.DOTALL | re.VERBOSE,
)
TOKEN = re.compile(r"#\[cfg\(test\)\]|\w+(?:::\w+)*|::|\S")


class Crate:
    """A module is named by a tuple, and the crate's root by the empty one."""

    def __init__(self, source):
        # For each module, the paths that it writes, and what each name that it imports stands for.
        self.paths = {}
        self.imports = defaultdict(dict)
        self.globs = defaultdict(list)
        self.source = source
        self.read_file((), source / "lib.rs")

    def read_file(self, module, file):
        self.read(module, iter(TOKEN.findall(NOT_CODE.sub(" ", file.read_text()))))

    def read(self, module, tokens):
        self.paths[module] = []
        depth = 0
        for token in tokens:
            if token == "#[cfg(test)]":
                depth += skip_item(tokens)
            elif token == "mod":
                self.read_child((*module, next(tokens)), tokens)
            elif token == "use":
                self.read_use(module, (), tokens)
            elif token in ("{", "}"):
                depth += 1 if token == "{" else -1
            elif "::" in token or token[0].isupper():
                self.paths[module].append(tuple(token.split("::")))
            if depth < 0:
                return

    def read_child(self, module, tokens):
        if next(tokens) == "{":
            return self.read(module, tokens)
        folder = self.source.joinpath(*module)
        file = folder.with_suffix(".rs")
        return self.read_file(module, file if file.exists() else folder / "mod.rs")

    def read_use(self, module, prefix, tokens):
        """Reads a `use` to its end, or one of its lists to the closing brace."""
        path, name = prefix, None
        for token in tokens:
            if token == "{":
                self.read_use(module, path, tokens)
            elif token == "*":
                self.globs[module].append(path)
                self.paths[module].append(path)
            elif token == "as":
                name = next(tokens)
            elif token in (",", "}", ";"):
                if name:
                    self.imports[module][name] = path
                    self.paths[module].append(path)
                if token != ",":
                    return
                path, name = prefix, None
            elif token != "::":
                path += () if token == "self" and prefix else tuple(token.split("::"))
                name = path[-1]

    def follow(self, module, path, seen=frozenset()):
        """The modules that a path leads through, following re-exports."""
        if not path or (module, path) in seen or len(seen) > 20:
            return []
        name, rest = path[0], path[1:]
        seen |= {(module, path)}
        inner = {"crate": (), "self": module, "super": module[:-1]}.get(name, (*module, name))
        if inner in self.paths:
            return [inner, *self.follow(inner, rest, seen)]
        if name in self.imports[module]:
            return self.follow(module, self.imports[module][name] + rest, seen)
        for glob in self.globs[module]:
            trail = self.follow(module, glob, seen)
            if trail and (found := self.follow(trail[-1], path, seen)):
                return found
        return []

    def uses_among_siblings(self):
        """For each module, the siblings that it or its children use, each with an example."""
        uses = defaultdict(dict)
        for module, paths in self.paths.items():
            for path in paths:
                for used in self.follow(module, path):
                    for level, (ours, theirs) in enumerate(zip(module, used, strict=False), 1):
                        if ours != theirs:
                            example = f"{'::'.join(module)} uses {'::'.join(path)}"
                            uses[module[:level]].setdefault(used[:level], example)
                            break
        return uses

    def circles(self):
        """Circles that share no link. Each is the list of the imports that make it."""
        uses, found = self.uses_among_siblings(), []
        while True:
            try:
                graphlib.TopologicalSorter(uses).prepare()
                return found
            except graphlib.CycleError as error:
                ring = error.args[1][::-1]
                links = zip(ring, ring[1:], strict=False)
                found.append([uses[user].pop(used) for user, used in links])


def skip_item(tokens):
    """Returns -1 if the item ended at the brace that closes the block around it."""
    depth = 0
    for token in tokens:
        depth += (token in "{[(") - (token in ")]}")
        if depth < 0 or depth == 0 and token in ";}":
            break
    return depth
