//! Decides which failures are worth another attempt, and how long to wait for it.

use std::time::{Duration, Instant, SystemTime};

use humantime::{format_duration, format_rfc3339_seconds};
use reqwest::header::{DATE, HeaderMap, RETRY_AFTER};

use crate::{Error, Host};

/// A host that can't be reached gets few attempts, since its name may be mistyped.
const MAX_UNREACHABLE_ATTEMPTS: u32 = 5;
const MAX_ATTEMPTS: u32 = 10;
const INITIAL_BACKOFF: Duration = Duration::from_millis(200);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
const MAX_TOTAL_WAIT: Duration = Duration::from_mins(5);
const MAX_BRIEF_TIME: Duration = Duration::from_secs(2);
/// A longer `Retry-After` is cut to this, so that it can be added to the time.
const MAX_RETRY_AFTER: Duration = Duration::from_hours(365 * 24);

#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error("{0}")]
    Unreachable(String),
    /// The server is there, but is overloaded or broken for now.
    #[error("{why}")]
    Busy { why: String, retry_after: Option<Duration> },
    /// The server would give the same answer again.
    #[error("{0}")]
    Refused(String),
    /// The trouble is on this host, so no other endpoint would help.
    #[error("{0}")]
    Fatal(#[from] Error),
}

impl Failure {
    pub(super) fn busy(why: String) -> Self {
        Self::Busy { why, retry_after: None }
    }

    /// Joins the failures of two endpoints. The next attempt is due when either may be asked again.
    pub(super) fn and(self, other: Self) -> Self {
        let why = format!("{self}; {other}");
        match (self, other) {
            (Self::Busy { retry_after: first, .. }, Self::Busy { retry_after: second, .. }) => {
                Self::Busy { why, retry_after: first.min(second) }
            }
            (Self::Busy { retry_after, .. }, _) | (_, Self::Busy { retry_after, .. }) => {
                Self::Busy { why, retry_after }
            }
            (Self::Unreachable(_), _) | (_, Self::Unreachable(_)) => Self::Unreachable(why),
            _ => Self::Refused(why),
        }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Fatal(error) => error,
            other => Self::Image(other.to_string()),
        }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Patience {
    Full,
    /// The caller can do without an answer, so it gets the last failure as it is, and soon.
    Brief,
}

pub(super) async fn retry<T>(
    host: &dyn Host,
    what: &str,
    patience: Patience,
    mut attempt: impl AsyncFnMut() -> Result<T, Failure>,
) -> Result<T, Failure> {
    let began = Instant::now();
    let mut schedule = Schedule::default();
    loop {
        let failure = match attempt().await {
            Err(failure @ (Failure::Unreachable(_) | Failure::Busy { .. })) => failure,
            outcome => return outcome,
        };
        let wait = match (schedule.next_wait(&failure, SystemTime::now()), patience) {
            (Ok(wait), Patience::Full) => wait,
            (Ok(wait), Patience::Brief) if began.elapsed() + wait <= MAX_BRIEF_TIME => wait,
            (_, Patience::Brief) => return Err(failure),
            (Err(why), Patience::Full) => return Err(Failure::Refused(format!("{what} {why}"))),
        };
        host.progress(&format!("{what}: trying again in {}: {failure}", format_duration(wait)));
        tokio::time::sleep(wait).await;
    }
}

#[derive(Default)]
struct Schedule {
    failures: u32,
    unreachable: u32,
    waited: Duration,
}

impl Schedule {
    /// Returns the wait before the next attempt, or why there is none.
    fn next_wait(&mut self, failure: &Failure, now: SystemTime) -> Result<Duration, String> {
        let backoff = (INITIAL_BACKOFF * (1 << self.failures)).min(MAX_BACKOFF);
        self.failures += 1;
        self.unreachable += u32::from(matches!(failure, Failure::Unreachable(_)));
        let wait = match failure {
            Failure::Busy { retry_after: Some(asked), .. } => backoff.max(*asked),
            _ => backoff,
        };
        self.waited += wait;
        if self.waited > MAX_TOTAL_WAIT {
            return Err(format!(
                "could not be pulled: {failure}. The next attempt is due in {}, and a pull waits {} at most; \
                 build again after {}, or use a login or a mirror with a higher limit",
                format_duration(wait),
                format_duration(MAX_TOTAL_WAIT),
                format_rfc3339_seconds(now + wait),
            ));
        }
        if self.failures == MAX_ATTEMPTS || self.unreachable == MAX_UNREACHABLE_ATTEMPTS {
            return Err(format!("could not be pulled in {} attempts: {failure}", self.failures));
        }
        Ok(wait)
    }
}

/// Reads `Retry-After`. A date counts from the reply's own `Date`, since the two hosts' clocks may differ.
pub(super) fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let date = |name| httpdate::parse_http_date(headers.get(name)?.to_str().ok()?).ok();
    let seconds = match headers.get(RETRY_AFTER)?.to_str().ok()?.trim().parse() {
        Ok(seconds) => seconds,
        Err(_) => {
            let wait = date(RETRY_AFTER)?.duration_since(date(DATE).unwrap_or_else(SystemTime::now)).ok()?;
            wait.as_secs() + u64::from(wait.subsec_nanos() > 0)
        }
    };
    Some(Duration::from_secs(seconds).min(MAX_RETRY_AFTER))
}

#[test]
fn retry_after_is_seconds_or_a_date_on_the_servers_clock() {
    let seconds = |value: &str| {
        let headers = [(RETRY_AFTER, value), (DATE, "Sun, 06 Nov 1994 08:49:00 GMT")];
        let headers = headers.into_iter().map(|(name, value)| (name, value.parse().unwrap())).collect();
        retry_after(&headers).map(|wait| wait.as_secs())
    };
    assert_eq!(seconds("120"), Some(120));
    assert_eq!(seconds("Sun, 06 Nov 1994 08:49:37 GMT"), Some(37));
    assert_eq!(seconds("Sunday, 06-Nov-94 08:50:00 GMT"), Some(60));
    assert_eq!(seconds(&u64::MAX.to_string()), Some(MAX_RETRY_AFTER.as_secs()));
    assert_eq!(["Sun, 06 Nov 1994 08:00:00 GMT", "-1", "soon", ""].map(seconds), [None; 4]);
}

#[test]
fn waits_follow_the_server_and_are_bounded() {
    let run = |failure: Failure| {
        let mut schedule = Schedule::default();
        let mut waits = Vec::new();
        loop {
            match schedule.next_wait(&failure, SystemTime::UNIX_EPOCH) {
                Ok(wait) => waits.push(wait.as_millis()),
                Err(why) => return (waits, why),
            }
        }
    };
    let asking =
        |seconds| Failure::Busy { why: "429".into(), retry_after: Some(Duration::from_secs(seconds)) };
    assert_eq!(run(Failure::Unreachable("down".into())).0, [200, 400, 800, 1600]);
    assert_eq!(run(Failure::busy("503".into())).0.iter().sum::<u128>(), 81_000);
    assert_eq!(run(asking(0)).0.len(), 9);
    assert_eq!(run(asking(100)).0, [100_000; 3]);
    assert_eq!(run(asking(3600).and(Failure::busy("cut short".into()))).0[0], 200);
    let (waits, why) = run(Failure::Refused("404".into()).and(asking(3600)));
    assert!(waits.is_empty() && why.contains("404; 429") && why.contains("1970-01-01T01:00:00Z"), "{why}");
}
