//! Keeps the tail of a VM's serial console and of its VMM's own messages, to explain failures.
//!
//! They pass through a FIFO. It never fills the host's disk, and a later supervisor can open it again.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use airlock_common::locks::lock;
use rustix::fs::{CWD, Mode, OFlags};
use tokio::net::unix::pipe;
use tokio::task::JoinHandle;

const FIFO_FILE: &str = "console";
const TAIL_BYTES: usize = 16 << 10;
/// With the FIFO's 64 KiB, this bounds what a flood costs the supervisor.
const READ_INTERVAL: Duration = Duration::from_millis(50);

pub struct Console {
    shared: Arc<Shared>,
    reader: JoinHandle<()>,
}

struct Shared {
    fifo: pipe::Receiver,
    tail: Mutex<VecDeque<u8>>,
}

impl Console {
    /// Makes the FIFO, and returns the VMM's end. That end reads too, so writes never raise SIGPIPE.
    pub fn create(folder: &Path) -> io::Result<File> {
        rustix::fs::mkfifoat(CWD, folder.join(FIFO_FILE), Mode::RUSR | Mode::WUSR)?;
        Ok(rustix::fs::open(
            folder.join(FIFO_FILE),
            OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC,
            Mode::empty(),
        )?
        .into())
    }

    /// QEMU accepts only a write-only descriptor.
    pub fn open_for_writing(folder: &Path) -> io::Result<std::os::fd::OwnedFd> {
        Ok(rustix::fs::open(
            folder.join(FIFO_FILE),
            OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC,
            Mode::empty(),
        )?)
    }

    pub fn open(folder: &Path) -> io::Result<Self> {
        let fifo = pipe::OpenOptions::new().read_write(true).open_receiver(folder.join(FIFO_FILE))?;
        let shared = Arc::new(Shared { fifo, tail: Mutex::default() });
        let task_shared = shared.clone();
        let reader = tokio::spawn(async move {
            while task_shared.fifo.readable().await.is_ok() {
                // Tokio must see the FIFO empty before it will wait again.
                let _ = task_shared.fifo.try_io(|| {
                    drop(task_shared.drain());
                    Err::<(), _>(io::ErrorKind::WouldBlock.into())
                });
                tokio::time::sleep(READ_INTERVAL).await;
            }
        });
        Ok(Self { shared, reader })
    }

    /// Returns why the guest's kernel has stopped, if the console shows that it has.
    pub fn halt_reason(&self) -> Option<&'static str> {
        const MARKERS: [(&str, &str); 4] = [
            ("] Kernel panic - ", "the guest's kernel panicked"),
            ("] reboot: Power ", "the guest powered off"),
            ("] reboot: System halted", "the guest powered off"),
            ("] reboot: Restarting system", "the guest asked for a reboot"),
        ];
        let tail = self.tail();
        MARKERS.into_iter().find(|(marker, _)| tail.contains(marker)).map(|(_, cause)| cause)
    }

    pub fn tail(&self) -> String {
        String::from_utf8_lossy(self.shared.drain().make_contiguous()).into_owned()
    }

    /// Formats the last lines so that they can be appended to an error message.
    pub fn error_suffix(&self) -> String {
        match airlock_common::text::last_lines(self.shared.drain().make_contiguous(), 20) {
            lines if lines.is_empty() => "; its console is empty".into(),
            lines => format!("; its console ends:{lines}"),
        }
    }
}

impl Shared {
    fn drain(&self) -> MutexGuard<'_, VecDeque<u8>> {
        let mut tail = lock(&self.tail);
        let mut buffer = [0; TAIL_BYTES];
        for _ in 0..4 {
            let Ok(len) = rustix::io::read(&self.fifo, &mut buffer) else { break };
            let excess = (tail.len() + len).saturating_sub(TAIL_BYTES);
            tail.drain(..excess);
            tail.extend(&buffer[..len]);
        }
        tail
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        self.reader.abort();
    }
}
