//! A sandbox's one console shell. It outlives the page, so a reload, a pause or a fork loses nothing.

use std::convert::Infallible;
use std::sync::Mutex;

use airlock_common::ids;
use airlock_common::job::{self, CONSOLE_SHELL, Input, Job};
use airlock_common::locks::lock;
use airlock_core::sandbox::{GuestHandle, Sandbox};
use airlock_protocol::guest::{Command, Open, Resize, TerminalSize, request, work};
use tokio::sync::{Notify, watch};

use super::emulator::Size;
use crate::failure::{Failure, Outcome};
use crate::guest::{self, in_time};

const MAX_UNSENT_BYTES: usize = 1 << 20;

fn to_message(size: Size) -> Option<TerminalSize> {
    let Size { rows, columns } = size.bounded();
    Some(TerminalSize { rows: rows.into(), columns: columns.into() })
}

/// Joins a process, from the oldest output that the guest has kept.
pub async fn join(guest: &GuestHandle, job: String) -> Outcome<Job> {
    ids::check_name(&job)?;
    in_time(guest.open(Open {
        job,
        attachment: ids::new(),
        offset: Some(0),
        observe: true,
        ..Open::default()
    }))
    .await
}

/// Returns the shell's id, and an attachment to it.
pub async fn join_or_start(sandbox: &Sandbox, guest: &GuestHandle, size: Size) -> Outcome<(String, Job)> {
    let mut all = guest::processes(guest).await?.into_iter();
    let last = all.rfind(|process| process.job.starts_with(CONSOLE_SHELL));
    // A held sandbox's old commands are frozen.
    let is_held = sandbox.with_record(|record| record.is_held);
    if let Some(shell) = last.filter(|shell| shell.done.is_none() && !is_held) {
        return Ok((shell.job.clone(), join(guest, shell.job).await?));
    }
    // The emulator lacks the VT100's own characters for lines.
    let env = vec![b"NCURSES_NO_UTF8_ACS=1".into()];
    let mut command = Command { terminal: to_message(size), stdin: true, env, ..Command::default() };
    sandbox.with_record(|record| record.setup.apply(&mut command));
    let open = Open {
        job: format!("{CONSOLE_SHELL}{}", ids::new()),
        ..job::open_request(work::Kind::Command(command))
    };
    Ok((open.job.clone(), in_time(guest.open(open)).await?))
}

/// Holds what is on its way to the shell, so that a guest that has stopped reading holds nothing else up.
pub struct Keyboard {
    unsent: Mutex<Vec<u8>>,
    typed: Notify,
    size: watch::Sender<Size>,
}

impl Keyboard {
    pub fn new(size: Size) -> Self {
        Self { unsent: Mutex::default(), typed: Notify::new(), size: watch::Sender::new(size) }
    }

    pub fn type_keys(&self, keys: &[u8]) -> Outcome<()> {
        let mut unsent = lock(&self.unsent);
        if unsent.len() + keys.len() > MAX_UNSENT_BYTES {
            return Err(Failure::invalid("the shell is not reading, so some of the input was not sent"));
        }
        unsent.extend(keys);
        self.typed.notify_one();
        Ok(())
    }

    pub fn resize(&self, size: Size) {
        self.size.send_replace(size);
    }

    /// A failure here also ends the output, which reports it.
    pub async fn pass_on(&self, guest: &GuestHandle, shell: &str, mut input: Input) -> Infallible {
        let keys = async {
            loop {
                self.typed.notified().await;
                let keys = std::mem::take(&mut *lock(&self.unsent));
                let _ = input.write(keys).await;
            }
        };
        let sizes = async {
            let mut sizes = self.size.subscribe();
            loop {
                let size = to_message(*sizes.borrow_and_update());
                let _ = guest::call(guest, request::Kind::Resize(Resize { job: shell.into(), size })).await;
                let _ = sizes.changed().await;
            }
        };
        tokio::select! {
            never = keys => never,
            never = sizes => never,
        }
    }
}
