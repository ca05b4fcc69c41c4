"""Reads a program's commands, arguments and flags from its `--help`.

`python cli_surface.py AIRLOCK AIRLOCK_ROOTFS` prints released_cli.txt, which lets the check run without
the released binaries. Each line has a command, and then what it accepts:

    --name, -n/--name   a flag, and its short form
    --name=             a flag that takes a value
    --name=qemu         one of the values that it lists
    --name=$VARIABLE    the variable that sets it
    1, 1?, 1...         the first argument; it is optional; it repeats
"""

import re
import subprocess
import sys

# No help page lists these, but the packages and older CLIs run them.
HIDDEN_COMMANDS = {"airlock": ["supervisor", "manual"]}

COMMAND = re.compile(r"^  ([a-z][\w-]*)(?:.*\[alias(?:es)?: (.*)\])?", re.MULTILINE)
FLAG = re.compile(r"(?:(-\w), )?(--[\w-]+)( <)?")
ARGUMENT = re.compile(r"([<\[])\S*?(\.\.\.)?(?:\s|$)")
# An entry's description is on its own line, or on lines that are indented further.
ENTRY_START = re.compile(r"^ {2,6}(?=[-<\[])", re.MULTILINE)


def listed_values(entry):
    inline = re.search(r"\[possible values: (.*?)\]", entry)
    return inline[1].split(", ") if inline else re.findall(r"^ +- ([\w-]+)", entry, re.MULTILINE)


def accepted(page):
    """What one help page says that its command accepts."""
    found = set()
    position = 0
    for entry in ENTRY_START.split(page)[1:]:
        if flag := FLAG.match(entry):
            short, name, takes_value = flag.groups()
            found.add(f"{name}=" if takes_value else name)
            found.update([f"{short}/{name}"] if short else [])
        else:
            position += 1
            name = str(position)
            bracket, repeats = ARGUMENT.match(entry).groups()
            found.add(name)
            found.update([f"{name}?"] if bracket == "[" else [])
            found.update([f"{name}..."] if repeats else [])
        found.update(f"{name}={value}" for value in listed_values(entry))
        found.update(f"{name}=${variable}" for variable in re.findall(r"\[env: (\w+)", entry))
    return found


def subcommands(page):
    section = page.partition("\nCommands:\n")[2].partition("\n\n")[0]
    for name, aliases in COMMAND.findall(section):
        if name != "help":
            yield from [name, *filter(None, aliases.split(", "))]


def read(binary, program, *words):
    """Maps each command under `words`, such as "airlock key ls", to what it accepts."""
    ran = subprocess.run([binary, *words, "--help"], capture_output=True, text=True, check=False)
    if ran.returncode != 0:
        return {}
    command = " ".join([program, *words])
    surface = {command: accepted(ran.stdout)}
    for name in [*subcommands(ran.stdout), *HIDDEN_COMMANDS.get(command, [])]:
        surface |= read(binary, program, *words, name)
    return surface


def parse(text, program):
    """One program's part of released_cli.txt, in the form that `read` gives."""
    lines = (line.split(": ", 1) for line in text.splitlines())
    return {command: set(rest.split()) for command, rest in lines if command.split()[0] == program}


if __name__ == "__main__":
    for binary, program in zip(sys.argv[1:], ["airlock", "airlock-rootfs"], strict=True):
        for command, items in read(binary, program).items():
            print(f"{command}:", *sorted(items))
