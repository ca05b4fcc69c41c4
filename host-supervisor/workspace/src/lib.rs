//! Sends a project into a sandbox, and merges the result back.
