//! Learns the mirrors in the base image's apt sources when the config names none.

use std::io::Write;
use std::sync::{Arc, OnceLock};

use ferroday_cage::provision::debian::Debian;
use ferroday_cage::provision::{Fetch, FetchError, FetchRequest};

/// It fetches nothing, and keeps the first URL that it is asked for.
struct FirstUrl(Arc<OnceLock<String>>);

impl Fetch for FirstUrl {
    fn fetch(&mut self, request: &FetchRequest<'_>, _: &mut dyn Write) -> Result<(), FetchError> {
        self.0.get_or_init(|| request.url().into());
        Err(FetchError::not_found(request.url()))
    }
}

/// The library that builds the base image has the default, and shows it only by asking for a file.
fn default_mirror() -> Option<String> {
    let url = Arc::new(OnceLock::new());
    let builder = Debian::builder("trixie").architecture("amd64").fetcher(FirstUrl(url.clone()));
    let _ = builder.build().ok()?.resolve();
    Some(url.get()?.split_once("/dists/")?.0.into())
}

/// An image that mmdebstrap built takes its security fixes from a sibling of the default host.
pub fn default_mirrors() -> Vec<String> {
    let Some(mirror) = default_mirror() else { return Vec::new() };
    vec![format!("{}-security", mirror.replacen("://deb.", "://security.", 1)), mirror]
}

#[test]
fn the_builder_has_default_mirrors() {
    let [security, main] = default_mirrors().try_into().unwrap();
    assert!(main.ends_with("/debian"));
    assert!(security.contains("://security.") && security.ends_with("/debian-security"));
}
