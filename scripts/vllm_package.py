"""Reads the flags, variables, backends and defaults from the source of one vLLM release.

The source is parsed and never imported, so this needs neither torch nor a GPU.
"""

import ast
import re
from collections.abc import Iterator, Mapping
from functools import cached_property

_PARSERS = re.compile(r"vllm/(?:engine/arg_utils|entrypoints/.*(?:cli_args|cli/serve))\.py")
_CONFIG_CLASSES = {
    "--compilation-config": "CompilationConfig",
    "--speculative-config": "SpeculativeConfig",
    "--attention-config": "AttentionConfig",
    "--kernel-config": "KernelConfig",
    "pass_config": "PassConfig",
}
_CHOICE_TYPES = {
    "--moe-backend": ("MoEBackend", "InTreeMoEBackend"),
    "--linear-backend": ("LinearBackend",),
    "--all2all-backend": ("All2AllBackend", "all2all_backend"),
}
_ATTENTION = {"--attention-backend", "--mm-encoder-attn-backend", "VLLM_ATTENTION_BACKEND"}


class Package:
    def __init__(self, sources: Mapping[str, str]) -> None:
        """`sources` has the text of each Python file, by its path in the wheel."""
        self._sources = sources

    def has(self, name: str) -> bool:
        """Look for a name of the table: a flag or a variable, alone or with a value or a key."""
        option, _, detail = name.partition(" ")
        if not (option in self._flags or self._reads_variable(option)):
            return False
        if not detail:
            return True
        if option in _CONFIG_CLASSES:
            path = [option, *detail.split(".")]
            return path[-1] in self._fields(_CONFIG_CLASSES[path[-2]])
        return detail in self._choices(option)

    def contains(self, path: str, pattern: str) -> bool:
        """Search the files whose path matches for a pattern."""
        texts = (text for name, text in self._sources.items() if re.search(path, name))
        return any(re.search(pattern, text) for text in texts)

    def dev_routes(self) -> Iterator[str]:
        """Yield the routes that only dev mode has. Early releases indent them under a condition."""
        for name, text in self._sources.items():
            is_main = name.endswith("/api_server.py")
            if is_main:
                text = "".join(re.findall(r"\nif envs.VLLM_SERVER_DEV_MODE:\n(?: .*\n|\n)*", text))
            is_guarded = "entrypoints/" in name and "SERVER_DEV_MODE" in text
            if is_guarded or re.search(r"entrypoints/(?:serve/dev|rl)/", name):
                yield from re.findall(r'@router\.\w+\(\s*"(/[^"]*)"', text)

    def default(self, name: str) -> float | None:
        """Return the default of a numeric flag or variable, as it is on a GPU."""
        if not self.has(name):
            return None
        if name == "--gpu-memory-utilization" and self.contains(
            "config/cache", r"If unspecified, 1\.0 with the extensible KV cache"
        ):
            return 1.0
        field = name.removeprefix("--").replace("-", "_")
        for node in self._nodes(r"vllm/(?:envs\.py|config/)"):
            if isinstance(node, ast.AnnAssign) and ast.unparse(node.target) == field and node.value:
                return _number(node.value)
        return None

    def _reads_variable(self, name: str) -> bool:
        """A variable that is only declared has no effect."""
        if f'"{name}":' not in self._sources["vllm/envs.py"]:
            return False
        others = (text for path, text in self._sources.items() if path != "vllm/envs.py")
        return any(name in text and re.search(rf"\b{name}\b", text) for text in others)

    @cached_property
    def _flags(self) -> dict[str, ast.AST]:
        found: dict[str, ast.AST] = {}
        for node in self._nodes(_PARSERS.pattern):
            if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(".add_argument"):
                found |= {text: node for argument in node.args for text in _texts(argument)}
            # The server makes a flag of each field of these classes.
            elif isinstance(node, ast.ClassDef) and node.name.endswith("FrontendArgs"):
                found |= {f"--{field.replace('_', '-')}": node for field in _fields_of(node)}
        return found

    def _fields(self, class_name: str) -> set[str]:
        return {
            field
            for node in self._nodes("vllm/config/", f"class {class_name}")
            if isinstance(node, ast.ClassDef) and node.name == class_name
            for field in _fields_of(node)
        }

    def _choices(self, option: str) -> set[str]:
        if option in _ATTENTION:
            paths = r"attention/backends/registry\.py|platforms/interface\.py"
            return {
                field
                for node in self._nodes(paths)
                if isinstance(node, ast.ClassDef)
                and node.name in {"AttentionBackendEnum", "_Backend"}
                for field in _fields_of(node)
            }
        if option in _CHOICE_TYPES:
            return {
                text
                for node in self._nodes(r"vllm/config/(?:kernel|parallel)\.py")
                if _assigned_name(node) in _CHOICE_TYPES[option]
                for text in _texts(node)
            }
        if option in self._flags:
            return set(_texts(self._flags[option]))
        return {
            text
            for node in self._nodes(r"vllm/envs\.py")
            if isinstance(node, ast.Dict)
            for key, value in zip(node.keys, node.values, strict=True)
            if isinstance(key, ast.Constant) and key.value == option
            for text in _texts(value)
        }

    def _nodes(self, path: str, containing: str = "") -> Iterator[ast.AST]:
        for name, text in self._sources.items():
            if re.search(path, name) and containing in text:
                if name not in self._parsed:
                    self._parsed[name] = list(ast.walk(ast.parse(text)))
                yield from self._parsed[name]

    @cached_property
    def _parsed(self) -> dict[str, list[ast.AST]]:
        return {}


def _assigned_name(node: ast.AST) -> str | None:
    if isinstance(node, ast.Assign):
        return ast.unparse(node.targets[0])
    return ast.unparse(node.target) if isinstance(node, ast.AnnAssign) else None


def _fields_of(node: ast.ClassDef) -> Iterator[str]:
    return filter(None, map(_assigned_name, node.body))


def _texts(node: ast.AST) -> Iterator[str]:
    for inner in ast.walk(node):
        if isinstance(inner, ast.Constant) and isinstance(inner.value, str):
            yield inner.value


def _number(node: ast.expr) -> float | None:
    """Read `16`, `394 * 1024` or `Field(default=0.9)`."""
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
        return node.value
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        return (_number(node.left) or 0) * (_number(node.right) or 0)
    if isinstance(node, ast.Call):
        return next((_number(k.value) for k in node.keywords if k.arg == "default"), None)
    return None
