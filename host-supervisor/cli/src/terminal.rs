//! The user's own terminal, while a guest's process has it.

use std::io::Write;

use airlock_common::error::{Context, Result};
use rustix::stdio::{stdin, stdout};
use rustix::termios::{self, OptionalActions, Termios};

/// Ctrl-P, then Ctrl-Q.
const DETACH: [u8; 2] = [0x10, 0x11];
const ENTER_FULL_SCREEN: &[u8] = b"\x1b[?1049h";
const LEAVE_FULL_SCREEN: &[u8] = b"\x1b[?1049l";
/// These restore plain text, a visible cursor and normal keys, and turn off mouse and paste reports.
const DEFAULT_MODES: &[u8] =
    b"\x1b[0m\x1b[?25h\x1b[?1l\x1b>\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1006l\x1b[?2004l";

pub fn stdin_is_terminal() -> bool {
    termios::isatty(stdin())
}

/// Returns the rows and columns.
pub fn size() -> (u16, u16) {
    let known = [stdout(), stdin()]
        .into_iter()
        .filter_map(|fd| termios::tcgetwinsize(fd).ok())
        .find(|size| size.ws_row > 0);
    known.map_or((24, 80), |size| (size.ws_row, size.ws_col))
}

/// Raw mode, which is undone when this is dropped.
pub struct RawMode {
    original: Termios,
    full_screen: bool,
    /// The process ended by itself, and so had its chance to restore the screen.
    pub exited_cleanly: bool,
}

impl RawMode {
    pub fn enter() -> Result<Self> {
        let original = termios::tcgetattr(stdin()).context("reading the terminal's settings")?;
        let mut raw = original.clone();
        raw.make_raw();
        termios::tcsetattr(stdin(), OptionalActions::Now, &raw)
            .context("putting the terminal in raw mode")?;
        Ok(Self { original, full_screen: false, exited_cleanly: false })
    }

    pub fn observe(&mut self, output: &[u8]) {
        let mut switches = output
            .windows(ENTER_FULL_SCREEN.len())
            .filter(|bytes| [ENTER_FULL_SCREEN, LEAVE_FULL_SCREEN].contains(bytes));
        self.full_screen = switches.next_back().map_or(self.full_screen, |last| last == ENTER_FULL_SCREEN);
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        if (self.full_screen || !self.exited_cleanly) && termios::isatty(stdout()) {
            let leave = if self.full_screen { LEAVE_FULL_SCREEN } else { b"" };
            let _ = std::io::stdout().write_all(&[leave, DEFAULT_MODES, b"\r\n"].concat());
        }
        let _ = termios::tcsetattr(stdin(), OptionalActions::Now, &self.original);
    }
}

/// Finds the detach keys in what is typed.
#[derive(Default)]
pub struct DetachKeys {
    saw_prefix: bool,
}

impl DetachKeys {
    /// Returns what to pass on, and whether to detach after it. A Ctrl-P waits for the next key.
    pub fn filter(&mut self, typed: &[u8]) -> (Vec<u8>, bool) {
        let mut passed = Vec::new();
        for &key in typed {
            if self.saw_prefix && key == DETACH[1] {
                return (passed, true);
            }
            passed.extend(self.saw_prefix.then_some(DETACH[0]));
            self.saw_prefix = key == DETACH[0];
            passed.extend((!self.saw_prefix).then_some(key));
        }
        (passed, false)
    }
}

#[test]
fn the_detach_keys_may_come_in_two_reads() {
    let mut keys = DetachKeys::default();
    assert_eq!(keys.filter(b"a\x10b\x11\x10"), (b"a\x10b\x11".to_vec(), false));
    assert_eq!(keys.filter(b"\x11c"), (vec![], true));
}
