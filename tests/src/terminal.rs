//! Runs a program on a real pseudo-terminal, and reads its screen as a person would.

use std::io::{Read, Write};
use std::process::Child;
use std::sync::{Arc, Mutex};

use portable_pty::{CommandBuilder, MasterPty, PtySize, native_pty_system};
use vt100::{Parser, Screen};

use crate::{Cmd, eventually};

/// The program is killed when this is dropped.
pub struct Terminal {
    child: Child,
    master: Box<dyn MasterPty + Send>,
    keyboard: Mutex<Box<dyn Write + Send>>,
    parser: Arc<Mutex<Parser>>,
    initial_modes: String,
}

fn modes(master: &dyn MasterPty) -> String {
    format!("{:?}", master.get_termios().unwrap())
}

fn pty_size(rows: u16, columns: u16) -> PtySize {
    PtySize { rows, cols: columns, ..PtySize::default() }
}

fn non_zero(count: u16) -> std::num::NonZeroU16 {
    count.try_into().unwrap()
}

impl Terminal {
    pub fn start(Cmd { command, .. }: Cmd, rows: u16, columns: u16) -> Self {
        let mut builder = CommandBuilder::new(command.get_program());
        builder.args(command.get_args());
        for (name, value) in command.get_envs() {
            if let Some(value) = value {
                builder.env(name, value);
            }
        }
        builder.env("TERM", "xterm-256color");
        // portable-pty would start the program in the home directory.
        builder.cwd(std::env::current_dir().unwrap());

        let pty = native_pty_system().openpty(pty_size(rows, columns)).unwrap();
        let initial_modes = modes(&*pty.master);
        let child: Box<dyn portable_pty::Child> = pty.slave.spawn_command(builder).unwrap();
        // portable-pty's own `Child` reports a signal as exit code 1, and kills with SIGHUP first.
        let child = *child.downcast::<Child>().unwrap();

        let parser = Arc::new(Mutex::new(Parser::new(non_zero(rows), non_zero(columns), 0)));
        let screen = parser.clone();
        let mut output = pty.master.try_clone_reader().unwrap();
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(len @ 1..) = output.read(&mut buffer) {
                screen.lock().unwrap().process(&buffer[..len]);
            }
        });
        let keyboard = Mutex::new(pty.master.take_writer().unwrap());
        Self { child, master: pty.master, keyboard, parser, initial_modes }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn press(&self, keys: &str) {
        self.keyboard.lock().unwrap().write_all(keys.as_bytes()).unwrap();
    }

    pub fn resize(&self, rows: u16, columns: u16) {
        self.parser.lock().unwrap().set_size(non_zero(rows), non_zero(columns));
        self.master.resize(pty_size(rows, columns)).unwrap();
    }

    #[track_caller]
    pub fn until(&self, what: &str, holds: impl Fn(&Screen) -> bool) {
        eventually(what, || holds(self.parser.lock().unwrap().screen()));
    }

    /// Waits for `text` anywhere on the screen.
    #[track_caller]
    pub fn shows(&self, text: &str) {
        self.until(text, |screen| screen.contents().contains(text));
    }

    /// Waits for a whole line, so that the echo of a command doesn't match.
    #[track_caller]
    pub fn shows_line(&self, line: &str) {
        self.until(line, |screen| screen.contents().lines().any(|shown| shown.trim_end() == line));
    }

    /// Whether the terminal's modes are as the program found them.
    pub fn is_restored(&self) -> bool {
        modes(&*self.master) == self.initial_modes
    }

    /// Waits for the exit code, which is `None` after a signal. The terminal must have been restored.
    #[track_caller]
    pub fn finish(&mut self) -> Option<i32> {
        eventually("the program's end", || self.child.try_wait().unwrap().is_some());
        assert!(self.is_restored(), "the terminal was left as {}", modes(&*self.master));
        self.child.wait().unwrap().code()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if let (true, Ok(parser)) = (std::thread::panicking(), self.parser.lock()) {
            eprintln!("the screen:\n{}", parser.screen().contents());
        }
    }
}
