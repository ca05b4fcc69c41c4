//! The result of one check by `airlock doctor`.

use airlock_protocol::host;

pub enum Finding {
    Good(String),
    Warning(String),
    Bad(String),
}

pub fn to_message((check, finding): (&str, Finding)) -> host::Finding {
    let (status, detail) = match finding {
        Finding::Good(detail) => ("ok", detail),
        Finding::Warning(detail) => ("warning", detail),
        Finding::Bad(detail) => ("error", detail),
    };
    host::Finding { check: check.into(), status: status.into(), detail }
}
