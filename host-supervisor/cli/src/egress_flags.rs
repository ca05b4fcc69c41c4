//! The flags that say what a sandbox may reach. Their doc comments are the text of `--help`.

use airlock_protocol::host;
use clap::Args;

#[derive(Args)]
pub struct EgressFlags {
    /// Let it reach this: example.com, '*.example.com:8443', 'GET example.com/v1', 192.0.2.0/24, '*' or @PROFILE.
    /// With no port, 80 and 443
    #[arg(long, value_name = "RULE")]
    pub allow: Vec<String>,
    /// Keep it from this, whatever is allowed. With no port, every port
    #[arg(long, value_name = "RULE")]
    pub deny: Vec<String>,
    /// Let it reach this secret's hosts, and put the secret into its requests there
    #[arg(long, value_name = "NAME")]
    pub secret: Vec<String>,
}

impl EgressFlags {
    pub fn into_message(self) -> host::Egress {
        host::Egress { allow: self.allow, deny: self.deny, secrets: self.secret, ..Default::default() }
    }
}
