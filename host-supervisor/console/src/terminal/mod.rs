//! A terminal, emulated here. The page gets only rows of styled text, so no escape code reaches the browser.

mod emulator;
mod open;
mod session;
mod shell;

#[cfg(fuzzing)]
pub use self::emulator::fuzz as fuzz_emulator;
pub use self::open::open;
