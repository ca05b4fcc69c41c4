//! What a handler knows of a request that has a session.

use std::sync::Arc;

use airlock_core::account::OpenRequest;
use airlock_core::principal::Principal;
use serde_json::Value;

use crate::access::{Access, Operator};
use crate::failure::{Failure, Outcome};
use crate::limits::Share;

/// Handlers find this among the request's extensions.
#[derive(Clone)]
pub struct Visitor {
    pub principal: Principal,
    pub access: Arc<Access>,
    pub session: String,
    pub share: Arc<Share>,
    /// An owner's request counts as open for as long as this is held.
    pub _open: Option<Arc<OpenRequest>>,
    /// These are other nodes' rows of a list that each node has a part of.
    pub gathered: Vec<Value>,
}

impl Visitor {
    pub fn is_operator(&self) -> bool {
        self.principal.tenant().is_none()
    }

    pub fn operator(&self) -> Outcome<&dyn Operator> {
        self.access.operator().ok_or_else(Failure::for_operator_alone)
    }

    /// Whatever outlasts its request asks this again and again.
    pub fn check_session(&self) -> Outcome<()> {
        self.access.principal(&self.session).map(drop)
    }
}
