//! Takes secrets' values out of a stream, however it is split.

use std::sync::Arc;

use aho_corasick::{AhoCorasick, MatchKind};
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, Engine};
use percent_encoding::utf8_percent_encode;
use tokio::task::block_in_place;

use crate::secrets::place::URL_ESCAPED;
use crate::secrets::{Revealed, placeholder};
use crate::share::{OverQuota, Reservation};

/// A shorter encoding would turn up in replies by chance.
const MIN_ENCODED_LEN: usize = 8;
/// Larger patterns take milliseconds to build, which other tasks must not wait for.
const MAX_QUICK_BYTES: usize = 2 << 20;

/// Holds the forms that values may come back in, each with its replacement.
pub struct Patterns {
    forms: Vec<(Vec<u8>, String)>,
    finder: AhoCorasick,
    memory: Reservation,
}

/// Returns about the most that a secret adds to [`Patterns`]. Its forms come to 16 times its size, and the finder
/// takes 32 bytes for each of their bytes, and tables for their first few.
fn pattern_bytes(secret: &Revealed) -> usize {
    if secret.is_scrubbed { (32 << 10) + 16 * 32 * secret.size() } else { 0 }
}

fn forms_of(secret: &Revealed) -> Vec<String> {
    let value = &secret.value;
    let json = serde_json::Value::from(value.as_str()).to_string();
    let json = &json[1..json.len() - 1];
    let mut encoded = vec![BASE64_STANDARD.encode(value)];
    // Inside longer base64, a value has one form for each of three offsets, less its edge characters.
    for offset in 0..3 {
        let text = BASE64_STANDARD_NO_PAD.encode([&[0; 2][..offset], value.as_bytes()].concat());
        let inner = text.get((offset * 4).div_ceil(3)..(offset + value.len()) * 4 / 3).unwrap_or_default();
        encoded.extend([inner.replace('+', "-").replace('/', "_"), inner.into()]);
    }
    encoded.retain(|form| form.len() >= MIN_ENCODED_LEN);
    let escaped =
        [utf8_percent_encode(value, URL_ESCAPED).to_string(), json.replace('/', "\\/"), json.into()];
    let tokens = secret.tokens.iter().flat_map(|token| {
        [token.clone(), token.replace('/', "\\/"), utf8_percent_encode(token, URL_ESCAPED).to_string()]
    });
    [value.clone()].into_iter().chain(tokens).chain(escaped).chain(encoded).collect()
}

impl Patterns {
    /// Returns `None` if there are no secrets.
    pub fn of<'a>(secrets: impl Iterator<Item = &'a Revealed>) -> Option<Self> {
        let with_placeholder = |secret: &'a Revealed| {
            forms_of(secret).into_iter().map(|form| (form.into_bytes(), placeholder(&secret.name)))
        };
        let mut forms: Vec<_> =
            secrets.filter(|secret| secret.is_scrubbed).flat_map(with_placeholder).collect();
        forms.sort();
        forms.dedup_by(|a, b| a.0 == b.0);
        let mut builder = AhoCorasick::builder();
        // The finder is built for each connection, and this kind is the quickest to build.
        builder
            .match_kind(MatchKind::LeftmostLongest)
            .kind(Some(aho_corasick::AhoCorasickKind::NoncontiguousNFA));
        (!forms.is_empty()).then(|| Self {
            finder: builder
                .build(forms.iter().map(|(form, _)| form))
                .expect("values are far below its limits"),
            forms,
            memory: Reservation::default(),
        })
    }

    /// Replaces the values in a complete text. A stream needs a [`Scrubber`].
    pub fn replace(&self, text: &[u8]) -> Vec<u8> {
        self.finder.replace_all_bytes(text, &self.forms.iter().map(|(_, with)| with).collect::<Vec<_>>())
    }

    /// Searches text whose case has been lost, such as a header's name.
    pub fn occur_ignoring_case(&self, text: &str) -> bool {
        let occurs =
            |form: &[u8]| text.as_bytes().windows(form.len()).any(|part| part.eq_ignore_ascii_case(form));
        self.forms.iter().any(|(form, _)| form.len() >= MIN_ENCODED_LEN && occurs(form))
    }

    /// Overwrites the values with `*`, for bytes whose length must not change.
    pub fn mask(&self, bytes: &mut [u8]) {
        let found: Vec<_> = self.finder.find_iter(&*bytes).collect();
        found.iter().for_each(|found| bytes[found.range()].fill(b'*'));
    }

    /// Returns the first offset, at or after `from`, where a form may begin that `text` cuts short.
    fn partial_match_start(&self, text: &[u8], from: usize) -> usize {
        let start_of = |(form, _): &(Vec<u8>, String)| {
            (from.max((text.len() + 1).saturating_sub(form.len()))..text.len())
                .find(|&at| form.starts_with(&text[at..]))
        };
        self.forms.iter().filter_map(start_of).min().unwrap_or(text.len())
    }
}

/// Keeps the last patterns that a connection used, with the secrets that they are for.
#[derive(Default)]
pub struct PatternCache(Vec<Revealed>, Option<Arc<Patterns>>);

impl PatternCache {
    pub fn patterns_of<'a>(
        &mut self,
        secrets: impl Iterator<Item = &'a Revealed> + Clone,
        reservation: impl FnOnce() -> Reservation,
    ) -> Result<Option<Arc<Patterns>>, OverQuota> {
        if !secrets.clone().eq(&self.0) {
            let bytes = secrets.clone().map(pattern_bytes).sum();
            let mut memory = reservation();
            memory.grow(bytes)?;
            let build = || Patterns::of(secrets.clone());
            let mut patterns = if bytes > MAX_QUICK_BYTES { block_in_place(build) } else { build() };
            if let Some(patterns) = &mut patterns {
                patterns.memory = memory;
            }
            *self = Self(secrets.cloned().collect(), patterns.map(Arc::new));
        }
        Ok(self.1.clone())
    }
}

/// Holds back only what may be the start of a value, so a stream of events still arrives one by one.
pub struct Scrubber {
    pub patterns: Arc<Patterns>,
    held: Vec<u8>,
}

impl Scrubber {
    pub fn new(patterns: Arc<Patterns>) -> Self {
        Self { patterns, held: Vec::new() }
    }

    pub fn push(&mut self, data: &[u8]) -> Vec<u8> {
        let text = [&self.held, data].concat();
        let patterns = &self.patterns;
        let mut clean = Vec::with_capacity(text.len());
        let mut done = 0;
        let mut safe = patterns.partial_match_start(&text, 0);
        for found in patterns.finder.find_iter(&text) {
            if found.start() >= safe {
                break;
            }
            clean.extend(&text[done..found.start()]);
            clean.extend(patterns.forms[found.pattern()].1.as_bytes());
            done = found.end();
            if done > safe {
                safe = patterns.partial_match_start(&text, done);
            }
        }
        clean.extend(&text[done..safe]);
        self.held = text[safe..].into();
        clean
    }

    pub fn finish(&mut self) -> Vec<u8> {
        self.patterns.replace(&std::mem::take(&mut self.held))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn patterns(values: &[&str]) -> Arc<Patterns> {
        let secret = |value: &&str| Revealed {
            name: "KEY".into(),
            value: (*value).into(),
            is_scrubbed: true,
            ..Revealed::default()
        };
        Arc::new(Patterns::of(values.iter().map(secret).collect::<Vec<_>>().iter()).unwrap())
    }

    #[test]
    fn encoded_forms_are_found() {
        let value = "sk/\"very secret\"+1";
        let patterns = patterns(&[value]);
        let in_base64 = ["", "a", "ab"].map(|before| BASE64_STANDARD.encode(format!("{before}{value}!")));
        for text in in_base64
            .iter()
            .map(String::as_str)
            .chain([r#"sk\/\"very secret\"+1"#, "sk%2F%22very%20secret%22%2B1"])
        {
            assert!(
                String::from_utf8(patterns.replace(text.as_bytes())).unwrap().contains("airlock-secret-KEY"),
                "{text}"
            );
        }
    }

    #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
    async fn patterns_take_no_more_than_they_reserve() {
        for len in [10, 100, 16 << 10] {
            let value = (b'!'..=b'~').cycle().take(len).map(char::from).collect();
            let secret = Revealed { value, is_scrubbed: true, ..Revealed::default() };
            let within = |quota: usize| {
                let reservation = || Reservation::new(Arc::default(), Some(quota as u64));
                PatternCache::default().patterns_of([&secret].into_iter(), reservation)
            };
            let patterns = within(usize::MAX).unwrap().unwrap();
            let forms: usize = patterns.forms.iter().map(|(form, _)| form.len()).sum();
            assert!(within(forms + patterns.finder.memory_usage()).is_err(), "{len}");
        }
    }

    #[test]
    fn an_event_is_not_held_back() {
        assert_eq!(Scrubber::new(patterns(&["secret"])).push(b"data: sec\n\n"), b"data: sec\n\n");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), cases: 2000, ..Default::default() })]

        #[test]
        fn how_a_stream_is_split_changes_nothing(
            one in "[xy]{1,5}", other in "[xy]{1,5}", parts in prop::collection::vec("[xyz]{0,6}", 0..10),
        ) {
            let patterns = patterns(&[&one, &other]);
            let mut scrubber = Scrubber::new(patterns.clone());
            let mut clean: Vec<u8> = parts.iter().flat_map(|part| scrubber.push(part.as_bytes())).collect();
            clean.extend(scrubber.finish());
            prop_assert_eq!(&clean, &patterns.replace(parts.concat().as_bytes()));
            prop_assert!(!String::from_utf8(clean).unwrap().contains(&one));
        }
    }
}
