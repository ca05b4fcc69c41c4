//! A guest's requests to its volumes.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    airlock_volume::fuzzing::requests(tempfile::tempdir().unwrap().path(), data)
});
