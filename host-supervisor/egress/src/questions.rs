//! The connections that wait for an answer, in a sandbox that asks. An approval comes as a new allow rule.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::Duration;

use airlock_common::locks::lock;
use airlock_common::units;
use tokio::sync::Notify;

use crate::policy::Destination;
use crate::policy::rule::Rule;

/// Linux gives up on a connect after 127 s.
pub const ASK_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_QUESTIONS: usize = 32;
/// This leaves most of a sandbox's connections for what is allowed.
const MAX_WAITING: usize = 128;
const MAX_REJECTED: usize = 256;

/// All connections to one host and port share a question.
#[derive(Clone)]
pub struct Question {
    pub(crate) to: Destination,
    pub since_ms: u64,
    /// The newest of its connections stops waiting then.
    pub expires_ms: u64,
    waiting: usize,
}

impl Question {
    /// Returns the narrowest rule that would allow it.
    pub fn rule(&self) -> String {
        self.to.to_string()
    }
}

#[derive(Default)]
pub struct Questions {
    state: Mutex<State>,
    rejection: Notify,
}

#[derive(Default)]
struct State {
    open: Vec<Question>,
    /// Clients retry, and the user should not have to answer each try.
    rejected: VecDeque<Rule>,
}

/// One connection's place in the queue, which it leaves when this is dropped.
pub struct Ticket<'a> {
    questions: &'a Questions,
    to: &'a Destination,
    pub is_first: bool,
}

impl Questions {
    pub fn list(&self) -> Vec<Question> {
        lock(&self.state).open.clone()
    }

    /// Returns `None` if the queue is full.
    pub fn enter<'a>(&'a self, to: &'a Destination) -> Option<Ticket<'a>> {
        let open = &mut lock(&self.state).open;
        if open.iter().map(|question| question.waiting).sum::<usize>() >= MAX_WAITING {
            return None;
        }
        let now_ms = units::now_ms();
        let expires_ms = now_ms + units::millis(ASK_TIMEOUT);
        let known = open.iter().position(|question| question.to == *to);
        match known {
            Some(index) => {
                open[index].waiting += 1;
                open[index].expires_ms = expires_ms;
            }
            None if open.len() >= MAX_QUESTIONS => return None,
            None => open.push(Question { to: to.clone(), since_ms: now_ms, expires_ms, waiting: 1 }),
        }
        Some(Ticket { questions: self, to, is_first: known.is_none() })
    }

    pub fn reject(&self, rule: Rule) {
        let mut state = lock(&self.state);
        state.open.retain(|question| !rule.covers(&question.to));
        state.rejected.truncate(MAX_REJECTED - 1);
        state.rejected.push_front(rule);
        self.rejection.notify_waiters();
    }

    pub fn is_rejected(&self, to: &Destination) -> bool {
        lock(&self.state).rejected.iter().any(|rule| rule.covers(to))
    }
}

impl Ticket<'_> {
    pub async fn rejected(&self) {
        loop {
            let rejection = self.questions.rejection.notified();
            if self.questions.is_rejected(self.to) {
                return;
            }
            rejection.await;
        }
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        lock(&self.questions.state).open.retain_mut(|question| {
            question.waiting -= usize::from(question.to == *self.to);
            question.waiting > 0
        });
    }
}

#[test]
fn the_queue_is_bounded_and_empties() {
    let to = |port| Destination { target: crate::policy::Target::Name("a.test".into()), port };
    let destinations: Vec<_> = (1..1000).map(to).collect();
    let questions = Questions::default();
    let distinct: Vec<_> = destinations.iter().filter_map(|to| questions.enter(to)).collect();
    let repeated: Vec<_> = (0..1000).filter_map(|_| questions.enter(&destinations[0])).collect();
    assert_eq!([distinct.len(), distinct.len() + repeated.len()], [MAX_QUESTIONS, MAX_WAITING]);
    drop(distinct);
    assert_eq!(questions.list().iter().map(Question::rule).collect::<Vec<_>>(), ["a.test:1"]);
    drop(repeated);
    assert!(questions.list().is_empty());
}
