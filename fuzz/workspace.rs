//! A guest's report of its workspace.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| airlock_workspace::fuzzing::report(data));
