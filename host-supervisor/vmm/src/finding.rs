//! The result of one check by `airlock doctor`.

pub enum Finding {
    Good(String),
    Warning(String),
    Bad(String),
}
