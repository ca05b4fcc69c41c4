//! Why a request to etcd failed, and whether it may be sent again.

use std::fmt;

use airlock_common::error::{Error, error};
use airlock_common::text;
use tonic::{Code, Status};

/// This begins each error that hides a fault's details.
pub const SUBJECT: &str = "the cluster's etcd";

pub const CHECK_CA: &str = "set cluster.etcd.ca_file to the authority that signed its certificate";
pub const CHECK_NAME: &str = "give a name that its certificate has in cluster.etcd.endpoints";
pub const CHECK_SCHEME: &str = "check the port, and `http` or `https`, in cluster.etcd.endpoints";
pub const CHECK_HTTP2: &str = "give addresses that serve gRPC over HTTP/2 in cluster.etcd.endpoints";
pub const CHECK_IDENTITY: &str = "set cluster.etcd.identity_file to a client certificate that it trusts";
const CHECK_PASSWORD: &str = "check cluster.etcd.user and cluster.etcd.password";
const LOG_IN: &str =
    "set cluster.etcd.user and cluster.etcd.password, or an identity_file whose common name is a user's";
pub const GRANT: &str = "give cluster.etcd.user, or else the common name in cluster.etcd.identity_file, a role that \
                     may read and write the prefix /NAME/, where NAME is cluster.name or `airlock`";
const MAKE_ROOM: &str = "compact and defragment it, and disarm its alarm";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// The request was not sent.
    Unsent,
    /// The member did nothing, since it is cut off or an election is under way.
    NoLeader,
    /// The member did nothing, and needs a new connection or login.
    SessionEnded,
    /// The request may have taken effect, and may yet.
    Unknown,
    /// Every member would answer the same.
    Refused,
    Compacted,
    RequestTooLarge,
    ReplyTooLarge,
}

/// etcd gives one code to many errors, so its clients tell them apart by their text.
const ANSWERS: [(&str, Kind, Option<&str>); 12] = [
    ("etcdserver: no leader", Kind::NoLeader, None),
    ("etcdserver: leader changed", Kind::NoLeader, None),
    ("invalid auth token", Kind::SessionEnded, None),
    ("revision of auth store is old", Kind::SessionEnded, None),
    ("user name is empty", Kind::SessionEnded, Some(LOG_IN)),
    ("authentication failed", Kind::Refused, Some(CHECK_PASSWORD)),
    ("etcdserver: permission denied", Kind::Refused, Some(GRANT)),
    ("database space exceeded", Kind::Refused, Some(MAKE_ROOM)),
    ("revision has been compacted", Kind::Compacted, None),
    ("request is too large", Kind::RequestTooLarge, None),
    ("received message larger than max", Kind::RequestTooLarge, None),
    ("decoded message length too large", Kind::ReplyTooLarge, None),
];

#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    pub kind: Kind,
    pub cause: String,
    /// What the operator must do, if waiting won't help.
    pub remedy: Option<&'static str>,
}

/// The innermost error says the most.
pub fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

impl Fault {
    pub fn new(kind: Kind, cause: &str) -> Self {
        Self { kind, cause: text::line(cause.as_bytes()), remedy: None }
    }

    /// `otherwise` is the kind of an answer that is not a known one.
    pub fn of_answer(answer: &str, otherwise: Kind) -> Self {
        match ANSWERS.iter().find(|(sign, ..)| answer.contains(sign)) {
            Some(&(_, kind, remedy)) => Self { remedy, ..Self::new(kind, answer) },
            None => Self::new(otherwise, answer),
        }
    }

    pub fn at(self, endpoint: &str) -> Self {
        Self { cause: format!("etcd at {endpoint}: {}", self.cause), ..self }
    }

    /// A key's holder may see this, so it names no address, user or setting.
    pub fn into_error(self) -> Error {
        match self.kind {
            Kind::RequestTooLarge => error!(Invalid, "the record is too large for {SUBJECT}"),
            _ if self.remedy.is_some() => {
                error!(Unavailable, "{SUBJECT} refused this node, whose log tells its operator why")
            }
            Kind::Refused | Kind::Compacted => error!(Unavailable, "{SUBJECT} refused a request; try again"),
            _ => error!(Unavailable, "{SUBJECT} did not answer; try again when it is back"),
        }
    }
}

impl From<Status> for Fault {
    fn from(status: Status) -> Self {
        // Only a status that was made on this side, from a broken connection, has a source.
        if let Some(cause) = std::error::Error::source(&status) {
            return Self::new(Kind::Unknown, &root_cause(cause));
        }
        let is_refusal = matches!(status.code(), Code::InvalidArgument | Code::NotFound | Code::OutOfRange);
        Self::of_answer(status.message(), if is_refusal { Kind::Refused } else { Kind::Unknown })
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cause)?;
        self.remedy.map_or(Ok(()), |remedy| write!(f, "; {remedy}"))
    }
}
