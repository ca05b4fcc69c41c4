"""Template builds, for the tests."""

from e2b import Template


def build(template, name, **options):
    """Returns the lines of the build's log. They are also printed, for a test that fails."""
    lines = []

    def log(entry):
        lines.append(entry.message)
        print(entry)

    Template.build(template, name, on_build_logs=log, **options)
    return lines
