"""Finds ties in everything that isn't Python: C and CUDA, build files, requirements and containers."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatch

from clinfer.assess.scan import kinds
from clinfer.assess.scan.kinds import Hit, Patterns

_LONGEST_LINE = 2000  # the rest of a generated line isn't searched
_C_STRING = re.compile(r'"(?:\\.|[^"\\\n])*"')
_QUOTES_CODE = re.compile(r"#\s*include|\basm\b|__global__")
_C_COMMENT = re.compile(rf"({_C_STRING.pattern})|//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_HASH_COMMENT = re.compile(r"""("[^"\n]*"|'[^'\n]*')|(?<![^\s])#[^\n]*""")
_NEGATED = re.compile(r"ifndef|!(?!=)|\bNOT\b|\s-z\s|==\s*0|\b(no|without|disable)_", re.IGNORECASE)
_OPTIONAL_TABLE = re.compile(r"optional|extras|dependency-groups|\.group\.")
_INSTALLING = re.compile(r"\b(pip3?|conda|mamba|micromamba|uv|poetry)\b.*\b(install|add)\b")
_PROSE = re.compile(r"\s*(description|keywords|name|summary)\s*[=:]|\s*@?(echo|message)\b")


@dataclass(frozen=True)
class Language:
    names: str  # file name patterns, in lower case
    patterns: Patterns
    comment: re.Pattern[str] = _HASH_COMMENT
    branches: tuple[str, str, str, str] | None = None  # how `if`, `elif`, `else` and the end are spelled
    is_kernel: bool = False


_PREPROCESSOR = (r"#\s*if", r"#\s*elif", r"#\s*else\b", r"#\s*endif\b")
_COMMANDS = kinds.BUILDS + kinds.WHEELS + kinds.CONTAINERS
SHELL = Language("*.sh *.bash *.slurm *.sbatch", _COMMANDS, branches=(r"if\s", r"elif\s", r"else\b", r"fi\b"))
LANGUAGES = (
    Language("*.cu *.cuh", kinds.NATIVE_SOURCE, _C_COMMENT, _PREPROCESSOR, is_kernel=True),
    Language("*.c *.cc *.cpp *.cxx *.h *.hh *.hpp *.hip", kinds.NATIVE_SOURCE, _C_COMMENT, _PREPROCESSOR),
    Language(
        "cmakelists.txt *.cmake", kinds.CMAKE, branches=(r"if\s*\(", r"elseif\b", r"else\s*\(", r"endif\b")
    ),
    Language(
        "makefile makefile.* *.mk",
        _COMMANDS,
        branches=(r"ifn?(eq|def)\b", r"else\s+if", r"else\b", r"endif\b"),
    ),
    Language("meson.build *.bazel *.bzl .bazelrc", kinds.BUILDS),
    Language("dockerfile* containerfile* *.dockerfile", _COMMANDS),
    Language(
        "*requirements*.txt *requirements*.in constraints*.txt pipfile",
        kinds.REQUIREMENTS,
    ),
    Language("*environment*.y*ml env.y*ml conda*.y*ml", kinds.REQUIREMENTS),
    Language("pyproject.toml setup.cfg", kinds.REQUIREMENTS + kinds.FLAGS),
    Language("*.yml *.yaml", _COMMANDS + kinds.SETTINGS),
    Language("*.toml *.ini *.cfg config.pbtxt *config*.json *settings*.json", kinds.SETTINGS + kinds.FLAGS),
    SHELL,
)


def language_of(name: str, folder: str = "") -> Language | None:
    name = name.lower()
    if folder == "requirements":
        name = f"requirements-{name}"
    return next(
        (known for known in LANGUAGES if any(fnmatch(name, glob) for glob in known.names.split())), None
    )


def scan_text(text: str, language: Language) -> list[Hit]:
    hits = []
    continues_install = False
    for number, (line, guarded) in enumerate(_guarded_lines(_without_comments(text, language), language), 1):
        if _PROSE.match(line):
            continue
        installs = continues_install or bool(_INSTALLING.search(line))
        continues_install = installs and line.rstrip().endswith("\\")
        if language.comment is _C_COMMENT and not _QUOTES_CODE.search(line):
            line = _C_STRING.sub('""', line)  # a message may name a call
        found = kinds.kinds_in(line, language.patterns + (kinds.REQUIREMENTS if installs else ()))
        hits += [Hit(number, kind, guarded) for kind in found]
    if language.is_kernel and not any(hit.kind == "cuda-kernel" for hit in hits):
        hits.append(Hit(1, "cuda-kernel", False))  # only nvcc builds it, whatever it holds
    return hits


def _without_comments(text: str, language: Language) -> list[str]:
    clipped = "\n".join(line[:_LONGEST_LINE] for line in text.split("\n"))
    return language.comment.sub(lambda found: found[1] or "\n" * found[0].count("\n"), clipped).split("\n")


def _guarded_lines(lines: list[str], language: Language) -> Iterator[tuple[str, bool]]:
    """Each line, and whether it lies in a branch for the vendor or in a list of optional requirements."""
    open_tests: list[bool | None] = []  # for each open `if`: whether this branch is the one with the vendor
    optional = False
    for line in lines:
        stripped = line.strip()
        if re.fullmatch(r"\[+[\w.\"'-]+\]+", stripped):
            optional = bool(_OPTIONAL_TABLE.search(stripped))
        starts = [bool(re.match(word, stripped, re.IGNORECASE)) for word in language.branches or ()]
        is_if, is_elif, is_else, is_end = starts or [False] * 4
        if is_if and re.search(r";\s*fi\b", stripped):  # a whole conditional on one line
            yield line, True in open_tests or _polarity(stripped.partition(";")[0]) is True
            continue
        last = open_tests.pop() if open_tests and (is_elif or is_else or is_end) else None
        if is_if or is_elif:
            open_tests.append(_polarity(stripped))
        elif is_else:
            open_tests.append(None if last is None else not last)
        yield "" if is_if or is_elif else line, optional or True in open_tests or "optional = true" in line


def _polarity(test: str) -> bool | None:
    is_include_guard = re.search(r"ifndef\s+\w+_(H|HPP|CUH)_*$", test)
    if is_include_guard or not kinds.VENDOR_WORDS.search(test):
        return None
    return not _NEGATED.search(test)
