//! Turns text into an entry's detail: one short line, without the value of any variable or secret.

use std::collections::BTreeMap;
use std::ops::Bound::{Included, Unbounded};

use airlock_common::text;

/// A shorter value, such as `1`, stands in most command lines by chance.
const MIN_VALUE_BYTES: usize = 4;
/// Text that ends in this much of a value may have been cut short inside it.
const MIN_CUT_VALUE_BYTES: usize = 32;
const MAX_PART_BYTES: usize = 500;
const ELLIPSIS: &str = "…";

/// A piece of a detail.
pub(super) enum Part {
    /// The host made this text, and put no value in it.
    Plain(String),
    Text(Vec<u8>),
    /// A NUL separates the words.
    Command(Vec<u8>),
}

/// The values to hide, each with its name.
#[derive(Default)]
pub(super) struct Values {
    names: BTreeMap<Vec<u8>, Vec<u8>>,
    bytes: usize,
}

impl Values {
    pub fn insert(&mut self, name: &[u8], value: &[u8]) {
        if value.len() >= MIN_VALUE_BYTES && !self.names.contains_key(value) {
            self.bytes += name.len() + value.len() + 2 * size_of::<Vec<u8>>();
            self.names.insert(value.into(), name.into());
        }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Returns the length and the name of the longest value that begins `text`.
    fn at_start_of(&self, mut text: &[u8]) -> Option<(usize, &[u8])> {
        loop {
            let (value, name) = self.names.range::<[u8], _>((Unbounded, Included(text))).next_back()?;
            if text.starts_with(value) {
                return Some((value.len(), name));
            }
            text = &text[..text.iter().zip(value).take_while(|(one, other)| one == other).count()];
        }
    }

    /// As `at_start_of`, for a value that goes on past the end of `text`.
    fn cut_short_as(&self, text: &[u8]) -> Option<(usize, &[u8])> {
        let (value, name) = self.names.range::<[u8], _>((Included(text), Unbounded)).next()?;
        (text.len() >= MIN_CUT_VALUE_BYTES && value.starts_with(text)).then_some((text.len(), name))
    }
}

pub(super) fn detail(parts: &[Part], variables: &Values, secrets: &Values) -> String {
    let show = |part: &Part| match part {
        Part::Plain(text) => one_line(text.as_bytes()),
        Part::Text(text) => one_line(&hide_values(text, variables, secrets)),
        Part::Command(words) => one_line(&command_line(&hide_values(words, variables, secrets))),
    };
    parts.iter().map(show).collect()
}

/// Spaces are squeezed, so that a guest can't pad its text until it wraps and looks like a line of the host's.
fn one_line(bytes: &[u8]) -> String {
    let mut bytes = bytes.to_vec();
    bytes.dedup_by(|one, other| *one == b' ' && *other == b' ');
    let mut line = text::escape(&bytes);
    if line.len() > MAX_PART_BYTES {
        let end = (0..=MAX_PART_BYTES).rfind(|&end| line.is_char_boundary(end)).unwrap_or(0);
        line.replace_range(end.., ELLIPSIS);
    }
    line
}

/// Puts `$NAME` in place of each value. A secret must match whole, or else guesses would reveal it byte by byte.
fn hide_values(text: &[u8], variables: &Values, secrets: &Values) -> Vec<u8> {
    // A shell splits a value that has spaces into several words.
    let spaced: Vec<u8> = text.iter().map(|&byte| if byte == 0 { b' ' } else { byte }).collect();
    let mut shown = Vec::new();
    let mut at = 0;
    while at < text.len() {
        if shown.len() > 4 * MAX_PART_BYTES {
            shown.extend(ELLIPSIS.bytes());
            break;
        }
        let rest = &spaced[at..];
        let found = [variables.cut_short_as(rest), variables.at_start_of(rest), secrets.at_start_of(rest)];
        match found.into_iter().flatten().max_by_key(|(len, _)| *len) {
            Some((len, name)) => {
                shown.push(b'$');
                shown.extend(name.iter().take(MAX_PART_BYTES));
                at += len;
            }
            None => {
                shown.push(text[at]);
                at += 1;
            }
        }
    }
    shown
}

/// Quotes the words as a shell would need them.
fn command_line(words: &[u8]) -> Vec<u8> {
    let mut is_script = false;
    let show = |word: &[u8]| {
        let shown = hide_assignments(word, is_script);
        is_script = word.starts_with(b"-") && word.ends_with(b"c");
        let is_plain =
            |byte: &u8| byte.is_ascii_alphanumeric() || b"_-+=:,./@%$".contains(byte) || !byte.is_ascii();
        if !shown.is_empty() && shown.iter().all(is_plain) {
            return shown;
        }
        let pieces: Vec<&[u8]> = shown.split(|&byte| byte == b'\'').collect();
        [&b"'"[..], &pieces.join(&br"'\''"[..]), b"'"].concat()
    };
    words.split(|&byte| byte == 0).map(show).collect::<Vec<_>>().join(&b' ')
}

/// Hides what follows `NAME=` where the command line itself sets a variable, as `env` and a script can.
fn hide_assignments(word: &[u8], is_script: bool) -> Vec<u8> {
    let mut shown = Vec::new();
    let mut at = 0;
    while at < word.len() {
        let before = at.checked_sub(1).map(|before| word[before]);
        let in_name = |byte: &&u8| byte.is_ascii_uppercase() || byte.is_ascii_digit() || **byte == b'_';
        // Part of the name may have been a value, which now reads as `$` and another name.
        let follows_value = before == Some(b'$');
        let name_len = word[at..]
            .iter()
            .take_while(|byte| in_name(byte) || follows_value && byte.is_ascii_lowercase())
            .count();
        let is_assignment = name_len > 0
            && !word[at].is_ascii_digit()
            && word.get(at + name_len) == Some(&b'=')
            && before.is_none_or(|byte| byte.is_ascii_whitespace() || b";&|(`'\"=$".contains(&byte));
        let copied = if is_assignment { name_len + 1 } else { 1 };
        shown.extend(&word[at..at + copied]);
        at += copied;
        if is_assignment {
            let rest = &word[at..];
            let len = match before {
                None | Some(b'$') if !is_script => rest.len(),
                Some(quote @ (b'\'' | b'"')) => rest.iter().take_while(|&&byte| byte != quote).count(),
                _ => shell_word_len(rest),
            };
            // A reference to another variable tells nothing.
            let is_reference =
                rest.starts_with(b"$") && rest[1..len.max(1)].iter().all(|byte| in_name(&byte));
            shown.extend(if len == 0 || is_reference { &rest[..len] } else { ELLIPSIS.as_bytes() });
            at += len;
        }
    }
    shown
}

fn shell_word_len(text: &[u8]) -> usize {
    let mut quote = None;
    let mut is_escaped = false;
    let goes_on = |&&byte: &&u8| {
        match quote {
            _ if std::mem::take(&mut is_escaped) => {}
            Some(open) if byte == open => quote = None,
            None | Some(b'"') if byte == b'\\' => is_escaped = true,
            Some(_) => {}
            None if b"'\"".contains(&byte) => quote = Some(byte),
            None => return !byte.is_ascii_whitespace() && !b";&|".contains(&byte),
        }
        true
    };
    text.iter().take_while(goes_on).count()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn values(pairs: &[(&str, &str)]) -> Values {
        let mut values = Values::default();
        pairs.iter().for_each(|(name, value)| values.insert(name.as_bytes(), value.as_bytes()));
        values
    }

    fn command(words: &[&str], variables: &Values, secrets: &Values) -> String {
        detail(&[Part::Command(words.join("\0").into())], variables, secrets)
    }

    #[test]
    fn values_and_assignments_are_hidden_and_the_rest_stays() {
        let long = "0123456789".repeat(5);
        let variables = values(&[
            ("A", "1"),
            ("B", "abcd"),
            ("C", "abcdef"),
            ("D", "two words"),
            ("E", &long),
            ("stage", "PROD"),
        ]);
        let secrets = values(&[("KEY", &"k".repeat(50))]);
        for (words, expected) in [
            (&["sleep", "1", ""][..], "sleep 1 ''"),
            (&["echo", "abcdefg", "abcde", "abc"], "echo $Cg $Be abc"),
            (&["echo", "two", "words"], "echo $D"),
            (&["echo", &long[..40]], "echo $E"),
            (&["echo", &"k".repeat(51)], "echo $KEYk"),
            (&["env", "TOKEN=a b", "X=abcd", "dd", "if=/x"], "env TOKEN=… X=$B dd if=/x"),
            (&["sh", "-c", r#"T="a \" b" make; export U='c d'&& x"#], "sh -c 'T=… make; export U=…&& x'"),
            (&["sh", "-c", "run -e 'T=a b' P=$x1"], r"sh -c 'run -e '\''T=…'\'' P=…'"),
            (&["env", "PROD_KEY=a b", "MY_PROD=c"], "env $stage_KEY=… MY_$stage=…"),
            (&["echo", "a\n   \x1b[2Jb"], r"echo 'a\n \u{1b}[2Jb'"),
        ] {
            assert_eq!(command(words, &variables, &secrets), expected);
        }
        let guess = "k".repeat(49);
        assert_eq!(command(&[&guess], &variables, &secrets), guess);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_value_survives_and_the_line_is_short(
            hidden in prop::collection::vec("[abc]{4,8}", 1..6),
            pieces in prop::collection::vec(("[abcX=$ '\"\\\\\0\n\u{e9}]{0,40}", any::<prop::sample::Index>()), 0..40),
        ) {
            let variables = values(&hidden.iter().map(|value| ("V", value.as_str())).collect::<Vec<_>>());
            let text: String = pieces.iter().map(|(around, value)| format!("{around}{}", value.get(&hidden))).collect();
            for part in [Part::Text(text.clone().into()), Part::Command(text.into())] {
                let shown = detail(&[part], &variables, &Values::default());
                prop_assert!(hidden.iter().all(|value| !shown.contains(value.as_str())), "{}", shown);
                prop_assert!(shown.len() <= MAX_PART_BYTES + ELLIPSIS.len() && !shown.contains(char::is_control));
            }
        }
    }
}
