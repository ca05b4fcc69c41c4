//! The `[e2b]` table: where Airlock's defaults differ from E2B's, an operator can choose E2B's.

use serde::Deserialize;

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct E2b {
    /// A sandbox's ports need no token, unless its create says otherwise.
    pub public_ports: bool,
    /// The variables that a build's image and steps set are not set in its sandboxes.
    pub drop_build_variables: bool,
}
