//! A guest's output to the console's terminal.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| airlock_console::fuzz_emulator(data));
