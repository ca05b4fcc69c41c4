//! A part of one sandbox's history, as a key's owner may see it.

use std::ops::RangeInclusive;

use airlock_egress::audit::ALLOWED;

use super::entry::Entry;

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Severity {
    Info,
    Warning,
    Error,
}

/// Says which entries are wanted.
pub struct Page {
    pub unix_ms: RangeInclusive<u64>,
    pub is_newest_first: bool,
    pub limit: usize,
    pub min_severity: Severity,
    /// An entry's message must hold this.
    pub text: String,
}

impl Entry {
    pub fn severity(&self) -> Severity {
        match self.kind.as_str() {
            "lost" => Severity::Error,
            "hung" | "stalled" | "gap" | "checkpoint_failed" => Severity::Warning,
            "egress" if !self.detail.starts_with(ALLOWED) => Severity::Warning,
            _ => Severity::Info,
        }
    }

    pub fn message(&self) -> String {
        format!("{} {}", self.kind, self.detail).trim_end().into()
    }

    /// The gateway's reasons name the addresses that the host resolves, and a failure may name its files.
    fn without_host_details(mut self) -> Self {
        let end = match self.kind.as_str() {
            // The owner's variable may have had the reason's start for its value, and be shown in its place.
            "egress" => [": ", "$"].iter().filter_map(|mark| self.detail.find(mark)).min(),
            "checkpoint_failed" | "lost" => Some(0),
            _ => None,
        };
        self.detail.truncate(end.unwrap_or(usize::MAX));
        self
    }
}

impl Page {
    /// Applies the limit. Clients go on from the millisecond after the last that they got, so a page ends with a
    /// whole one, unless that would leave it empty.
    pub fn cut<T>(&self, items: &mut Vec<T>, unix_ms: impl Fn(&T) -> u64) {
        if let Some(next) = items.get(self.limit) {
            let whole = items.iter().position(|item| unix_ms(item) == unix_ms(next));
            items.truncate(whole.filter(|&whole| whole > 0).unwrap_or(self.limit));
        }
    }

    /// Picks from entries that are in the wanted times and order.
    pub(super) fn pick<E>(&self, entries: impl Iterator<Item = Result<Entry, E>>) -> Result<Vec<Entry>, E> {
        let is_wanted =
            |entry: &Entry| entry.severity() >= self.min_severity && entry.message().contains(&self.text);
        let mut picked: Vec<Entry> = entries
            .map(|entry| entry.map(Entry::without_host_details))
            .filter(|entry| entry.as_ref().map_or(true, is_wanted))
            .take(self.limit.saturating_add(1))
            .collect::<Result<_, E>>()?;
        self.cut(&mut picked, |entry| entry.unix_ms);
        Ok(picked)
    }
}

#[test]
fn a_page_splits_no_millisecond_and_tells_nothing_of_the_host() {
    let entries = [
        (1, "created", "base"),
        (2, "egress", "denied a.test:80: 10.0.0.1 is not a public address"),
        (2, "egress", "denied b.test:80${A}0.0.1 is not a public address"),
        (3, "checkpoint_failed", "writing /var/lib/airlock/a"),
    ];
    let pick = |skip, limit, min_severity, text: &str| {
        let entries = entries.iter().skip(skip).map(|&(unix_ms, kind, detail)| {
            Ok::<_, ()>(Entry { unix_ms, kind: kind.into(), detail: detail.into(), ..Entry::default() })
        });
        let page = Page { unix_ms: 0..=9, is_newest_first: false, limit, min_severity, text: text.into() };
        page.pick(entries).unwrap().iter().map(Entry::message).collect::<Vec<_>>()
    };
    assert_eq!(pick(0, 2, Severity::Info, ""), ["created base"]);
    assert_eq!(pick(1, 1, Severity::Info, ""), ["egress denied a.test:80"]);
    assert_eq!(
        pick(0, 9, Severity::Warning, ""),
        ["egress denied a.test:80", "egress denied b.test:80", "checkpoint_failed"]
    );
    assert!(pick(0, 9, Severity::Info, "0.0.1").is_empty() && pick(0, 0, Severity::Info, "").is_empty());
}
