//! Compares paths with prefixes, given that servers differ in how they read a path.

use percent_encoding::percent_decode;

/// Returns the segments as the most forgiving server would see them.
fn loose_segments(path: &str) -> Vec<Vec<u8>> {
    let once: Vec<u8> = percent_decode(path.as_bytes()).collect();
    let twice: Vec<u8> = percent_decode(&once).collect();
    let bare = |segment: &[u8]| {
        segment.split(|c| b";?#\0".contains(c)).next().unwrap_or_default().trim_ascii().to_ascii_lowercase()
    };
    twice.split(|c| b"/\\".contains(c)).map(bare).filter(|segment| !segment.is_empty()).collect()
}

/// Returns whether the path might lead out of a prefix that it begins with.
pub fn is_ambiguous(path: &str) -> bool {
    !path.starts_with('/') || loose_segments(path).iter().any(|segment| matches!(&segment[..], b"." | b".."))
}

pub fn is_under(path: &str, prefix: &str) -> bool {
    path.strip_prefix(prefix).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

pub fn may_be_under(path: &str, prefix: &str) -> bool {
    loose_segments(path).starts_with(&loose_segments(prefix))
}

#[test]
fn no_spelling_gets_into_or_out_of_a_prefix() {
    assert!(is_under("/v1", "/v1") && is_under("/v1/a", "/v1") && !is_under("/v10", "/v1"));
    for path in ["/admin", "//admin/", "/ADMIN/x", "/%61dmin", "/%2561dmin", "/admin;x=1", "/\\admin"] {
        assert!(may_be_under(path, "/admin"), "{path}");
    }
    assert!(!may_be_under("/administrator", "/admin"));
    for path in ["/v1/../x", "/v1/%2e%2E/x", "/v1/..;/x", "/v1/..%2fx", "/v1/..\\x", "/./x", "*"] {
        assert!(is_ambiguous(path), "{path}");
    }
    assert!(!is_ambiguous("/@scope%2fname/a..b/.well-known"));
}
