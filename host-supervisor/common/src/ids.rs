//! Random ids, the names that users give, and finding a thing by either.

use rustix::rand::{GetRandomFlags, getrandom};

use crate::error::{Result, error};

pub fn random<const N: usize>() -> [u8; N] {
    const { assert!(N <= 256, "the kernel fills no more than this without interruption") };
    let mut bytes = [0; N];
    getrandom(&mut bytes, GetRandomFlags::empty()).expect("every supported kernel has getrandom");
    bytes
}

pub fn new() -> String {
    hex::encode(random::<8>())
}

/// Gives a request a new id, which the log shows on all that is done for it.
pub fn request_span() -> tracing::Span {
    tracing::info_span!(parent: None, "request", id = new())
}

pub fn check_name(name: &str) -> Result<()> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "_.-".contains(c);
    if name.len() <= 63 && name.starts_with(|c: char| c.is_ascii_alphanumeric()) && name.chars().all(allowed)
    {
        return Ok(());
    }
    Err(error!(
        Invalid,
        "{name:?} can't be a name: use up to 63 letters, digits, '_', '.' and '-', a letter or digit first"
    ))
}

/// Something that users refer to.
pub trait Named {
    fn id(&self) -> &str;
    fn name(&self) -> &str;
}

impl<T: Named> Named for std::sync::Arc<T> {
    fn id(&self) -> &str {
        T::id(self)
    }

    fn name(&self) -> &str {
        T::name(self)
    }
}

/// A whole id wins over a name, and a name over a prefix of an id.
pub fn find<'a, T: Named + 'a>(
    wanted: &str,
    all: impl Iterator<Item = &'a T> + Clone,
) -> Result<Option<&'a T>> {
    if wanted.is_empty() {
        return Ok(None);
    }
    let exact = all
        .clone()
        .find(|item| item.id() == wanted)
        .or_else(|| all.clone().find(|item| item.name() == wanted));
    if exact.is_some() {
        return Ok(exact);
    }
    let mut prefixed = all.filter(|item| item.id().starts_with(wanted));
    match (prefixed.next(), prefixed.next()) {
        (Some(one), Some(other)) => {
            Err(error!(Invalid, "{wanted:?} begins both {} and {}; type more of it", one.id(), other.id()))
        }
        (only, _) => Ok(only),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Named for (&str, &str) {
        fn id(&self) -> &str {
            self.0
        }
        fn name(&self) -> &str {
            self.1
        }
    }

    #[test]
    fn ids_then_names_then_unique_prefixes() {
        let all = [("abc1", ""), ("abd2", "abc"), ("ff00", "abc1")];
        let id = |wanted| {
            find(wanted, all.iter()).map(|found| found.map(|item| item.0)).map_err(|e| e.to_string())
        };
        assert_eq!([id("abc1"), id("abc"), id("f")], [Ok(Some("abc1")), Ok(Some("abd2")), Ok(Some("ff00"))]);
        assert_eq!([id(""), id("zz")], [Ok(None), Ok(None)]);
        assert!(id("ab").unwrap_err().contains("type more"));
    }
}
