"""Finds the Dockerfiles that E2B's SDK would refuse, or would build with a part left out."""

from pathlib import Path

from e2b import Template, TemplateException
from e2b_dockerfile_utils import DockerfileInstruction, parse_dockerfile_ast

DROPPED_INSTRUCTIONS = {"ONBUILD", "SHELL"}
# The SDK follows these, or they change nothing.
KEPT_FLAGS = {"--chmod", "--chown", "--link", "--platform"}
UNPACKED_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")


def is_altered(instruction: DockerfileInstruction) -> bool:
    name, args = instruction.name, instruction.args
    return (
        name in DROPPED_INSTRUCTIONS
        or any(flag.partition("=")[0] not in KEPT_FLAGS for flag in instruction.flags)
        or (name == "FROM" and any("$" in arg for arg in args))
        or (name == "ADD" and any(source.endswith(UNPACKED_SUFFIXES) for source in args[:-1]))
    )


def needs_docker(dockerfile: Path) -> bool:
    """One with a mistake needs Docker too, whose error then names it."""
    try:
        if any(map(is_altered, parse_dockerfile_ast(dockerfile.read_text(encoding="utf-8")).instructions)):
            return True
        Template(file_context_path=dockerfile.parent).from_dockerfile(str(dockerfile))
    except (ValueError, TemplateException):
        return True
    return False
