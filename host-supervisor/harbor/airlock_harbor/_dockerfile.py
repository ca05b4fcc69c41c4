"""Finds the Dockerfiles that E2B's SDK would refuse, or would build differently from Docker."""

import re
from pathlib import Path

from e2b import Template, TemplateException
from e2b_dockerfile_utils import DockerfileInstruction, parse_dockerfile_ast

# The SDK runs the first two when the template is built, and drops the others.
ALTERED_INSTRUCTIONS = {"CMD", "ENTRYPOINT", "ONBUILD", "SHELL"}
# Its builds add the account `user`, often with the id 1000, and open these folders to it.
SDK_ACCOUNT = re.compile(r"\b(useradd|adduser|groupadd|addgroup)\b|(?<![\w.])/(home/user|code)(?![\w.-])")
# The SDK follows these, or they change nothing.
KEPT_FLAGS = {"--chmod", "--chown", "--link", "--platform"}
UNPACKED_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")


def is_altered(instruction: DockerfileInstruction) -> bool:
    name, args = instruction.name, instruction.args
    return (
        name in ALTERED_INSTRUCTIONS
        or any(map(SDK_ACCOUNT.search, [*args, *(heredoc.content for heredoc in instruction.heredocs)]))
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
