"""A program that uses only the Rust client compiles no VMM, gateway, SQLite or S3 code."""

from harness import ROOT, check_output

SERVER_ONLY = {
    *["airlock-core", "airlock-egress", "airlock-vmm"],
    *["firecracker-rs-sdk", "kvm-bindings", "kvm-ioctls", "landlock", "seccompiler"],
    *["hickory-resolver", "rcgen", "smoltcp"],
    *["libsqlite3-sys", "rusqlite"],
    "object_store",
}


def compiled_for(package):
    flags = ["--locked", "--edges", "normal,build", "--prefix", "none", "--package", package]
    return {line.split()[0] for line in check_output("cargo", "tree", *flags, cwd=ROOT).splitlines()}


def test_the_client_compiles_nothing_of_the_server():
    assert sorted(SERVER_ONLY & compiled_for("airlock-client")) == []


def test_the_list_names_what_the_server_compiles():
    """A renamed or replaced crate would otherwise slip past the check above."""
    assert sorted(SERVER_ONLY - compiled_for("airlock")) == []
