"""Runs code for the e2b-code-interpreter SDKs, inside a sandbox."""
