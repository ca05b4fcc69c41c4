//! Shares CPU time among sandboxes, by deficit round robin.
//!
//! Tokio is fair to tasks, so 500 connections would get 500 times the time of one. Here a sandbox's tasks queue
//! for one lock before each poll, so that tokio sees one of them at a time. Each poll is timed. For each [`TURN`]
//! that the sandbox has used, it yields once, which lets all other ready work run first. With no other work, a
//! yield costs a few microseconds.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use airlock_common::task::BoxFuture;
use tokio::sync::Mutex;
use tokio::task::yield_now;

/// A lone connection moves about one window in this time, so a longer turn would favour those who have many.
const TURN: Duration = Duration::from_micros(200);
/// A poll also looks long if the kernel stopped its thread, which is not the sandbox's doing.
const MAX_DEBT: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct Turns {
    /// The sandbox has used this much time that it has not yet yielded for.
    debt: Arc<Mutex<Duration>>,
    clock: fn() -> Instant,
}

impl Default for Turns {
    fn default() -> Self {
        Self { debt: Arc::default(), clock: Instant::now }
    }
}

impl Turns {
    /// Wraps a task's whole future. Nesting two of one sandbox would deadlock.
    pub fn run<F: Future<Output = ()> + Send + 'static>(&self, work: F) -> BoxFuture<'static, ()> {
        Box::pin(self.clone().take_turns(Box::pin(work)))
    }

    async fn take_turns(self, mut work: BoxFuture<'static, ()>) {
        loop {
            let mut debt = self.debt.lock().await;
            while *debt >= TURN {
                *debt -= TURN;
                yield_now().await;
            }
            let start = (self.clock)();
            let has_ended = poll_fn(|cx| Poll::Ready(work.as_mut().poll(cx).is_ready())).await;
            *debt = MAX_DEBT.min(*debt + ((self.clock)() - start));
            drop(debt);
            if has_ended {
                return;
            }
            next_wake().await;
        }
    }
}

/// Waits until anything wakes this task.
fn next_wake() -> impl Future<Output = ()> {
    let mut has_waited = false;
    poll_fn(move |_| if std::mem::replace(&mut has_waited, true) { Poll::Ready(()) } else { Poll::Pending })
}

/// HTTP/2 starts a task for each request.
impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for Turns {
    fn execute(&self, work: F) {
        tokio::spawn(self.run(work));
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::sync::atomic::AtomicU64;
    use std::sync::atomic::Ordering::Relaxed;

    use hyper::rt::Executor;

    use super::*;

    thread_local! {
        /// Only the test's own work moves this clock.
        static NOW: Cell<Instant> = Cell::new(Instant::now());
    }

    /// Starts tasks that are always ready. Returns the count of the microseconds that they get.
    fn busy_sandbox(tasks: usize, micros_per_poll: u64) -> Arc<AtomicU64> {
        let turns = Turns { debt: Arc::default(), clock: || NOW.get() };
        let used = Arc::<AtomicU64>::default();
        for _ in 0..tasks {
            let used = used.clone();
            turns.execute(poll_fn(move |cx| {
                NOW.set(NOW.get() + Duration::from_micros(micros_per_poll));
                used.fetch_add(micros_per_poll, Relaxed);
                cx.waker().wake_by_ref();
                Poll::<()>::Pending
            }));
        }
        used
    }

    #[tokio::test]
    async fn sandboxes_get_equal_time_whatever_they_run() {
        // One flow, 500 flows, a flood of cheap packets, and handshakes that each take long.
        let sandboxes =
            [(1, 50), (500, 50), (1, 20), (100, 3000)].map(|(tasks, cost)| busy_sandbox(tasks, cost));
        let start = NOW.get();
        let mut longest_wait = Duration::ZERO;
        while NOW.get() - start < Duration::from_secs(1) {
            let before = NOW.get();
            yield_now().await;
            longest_wait = longest_wait.max(NOW.get() - before);
        }
        let used = sandboxes.map(|used| used.load(Relaxed));
        assert!(used.iter().all(|micros| (237_500..262_500).contains(micros)), "{used:?}");
        // Other work waits for one round, and not for every busy task.
        assert!(longest_wait <= Duration::from_micros(3000) + 4 * TURN, "{longest_wait:?}");
    }

    #[tokio::test]
    async fn a_task_that_waits_or_ends_holds_up_no_other() {
        let turns = Turns::default();
        let (wake, woken) = tokio::sync::oneshot::channel::<()>();
        let waiting = tokio::spawn(turns.run(async { woken.await.unwrap() }));
        let aborted = tokio::spawn(turns.run(std::future::pending()));
        assert!(tokio::spawn(turns.run(async { panic!("on purpose") })).await.is_err());
        aborted.abort();
        turns.run(async { wake.send(()).unwrap() }).await;
        waiting.await.unwrap();
    }
}
