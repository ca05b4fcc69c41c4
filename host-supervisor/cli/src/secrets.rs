//! `secret`: stores credentials on the host. Nothing here can print a value.

use std::io::{BufRead, IsTerminal, Read};
use std::path::PathBuf;

use airlock_client::internal::reply_of;
use airlock_common::api_level;
use airlock_common::error::{Context, Result, error};
use airlock_common::task::blocking;
use airlock_protocol::guest::Empty;
use airlock_protocol::host::set_secret_request::Source;
use airlock_protocol::host::{self, SecretRef, SetSecretRequest};
use clap::builder::NonEmptyStringValueParser;
use clap::{ArgGroup, Args, Subcommand};
use rustix::termios::{self, LocalModes, OptionalActions};
use serde_json::{Value, json};
use tokio::signal::unix::{SignalKind, signal};

use crate::client::{connect, for_each};
use crate::flags::Format;
use crate::print;

/// This exceeds the supervisor's limit, so that the supervisor is the one to report it.
const MAX_VALUE_BYTES: u64 = 64 << 10;

#[derive(Subcommand)]
pub enum SecretAction {
    /// Add or replace a secret. Its value is read from stdin
    #[command(group(ArgGroup::new("scope").args(["service", "host"]).required(true).multiple(true)))]
    Set {
        /// Sandboxes get a variable of this name, with a placeholder in it
        name: String,
        /// Use a service's hosts, header and variables: anthropic, anthropic-oauth, openai, gemini, github, gitlab,
        /// huggingface or aws
        #[arg(long = "for", value_name = "SERVICE", conflicts_with_all = ["header", "basic", "query"])]
        service: Option<String>,
        /// Where it is sent: HOST[:PORT][/PATH], with methods before it if need be. With no port, 443. It replaces
        /// the hosts of --for
        #[arg(long, value_name = "RULE")]
        host: Vec<String>,
        /// The header to set, with {} for the value [default: "Authorization: Bearer {}"]
        #[arg(long)]
        header: Option<String>,
        /// Send it as this user's password, by Basic authentication
        #[arg(long, value_name = "USER", conflicts_with = "header")]
        basic: Option<String>,
        /// Send it in the query parameter of this name, and in no header
        #[arg(long, value_name = "NAME", conflicts_with_all = ["header", "basic"], value_parser = NonEmptyStringValueParser::new())]
        query: Option<String>,
        #[command(flatten)]
        source: SourceFlags,
    },
    /// List secrets, without their values
    #[command(visible_alias = "list")]
    Ls {
        #[command(flatten)]
        format: Format,
    },
    /// Remove secrets. Sandboxes lose them from their next request
    Rm {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
}

#[derive(Args)]
#[group(multiple = false)]
pub struct SourceFlags {
    /// Take the value from this variable of the supervisor's environment
    #[arg(long, value_name = "VAR")]
    from_env: Option<String>,
    /// Read the value from this file, at each request
    #[arg(long, value_name = "PATH")]
    from_file: Option<PathBuf>,
    /// Take the value from this shell command's output, which is kept for 30 s
    #[arg(long, value_name = "CMD")]
    from_command: Option<String>,
}

pub async fn manage(action: SecretAction) -> Result<u8> {
    match action {
        SecretAction::Set { name, service, host, header, basic, query, source } => {
            let level = (service.is_some() || query.is_some()).then_some(2);
            let source = Some(source.into_source(&name).await?);
            let request = SetSecretRequest {
                name,
                hosts: host,
                header: header.unwrap_or_default(),
                basic_user: basic,
                source,
                service: service.unwrap_or_default(),
                query: query.unwrap_or_default(),
            };
            let request = api_level::request(request, level);
            print::line(reply_of(connect().await?.api().set_secret(request).await)?.name);
        }
        SecretAction::Ls { format } => list(format).await?,
        SecretAction::Rm { names } => {
            return for_each(names, async |client, name| {
                reply_of(client.api().remove_secret(SecretRef { name }).await)
            })
            .await;
        }
    }
    Ok(0)
}

impl SourceFlags {
    async fn into_source(self, name: &str) -> Result<Source> {
        if let Some(path) = self.from_file {
            let path = std::path::absolute(path).context("finding the file")?.into_os_string().into_string();
            return path
                .map(Source::File)
                .map_err(|_| error!(Invalid, "the file's path is not UTF-8; rename it"));
        }
        if let Some(source) = self.from_env.map(Source::Variable).or(self.from_command.map(Source::Command)) {
            return Ok(source);
        }
        let mut bytes = Vec::new();
        if std::io::stdin().is_terminal() {
            bytes = prompt(name).await?;
        } else {
            std::io::stdin()
                .take(MAX_VALUE_BYTES)
                .read_to_end(&mut bytes)
                .context("reading the value from stdin")?;
        }
        // The request can carry only UTF-8, so the supervisor can't be the one to report this.
        String::from_utf8(bytes).map(Source::Value).map_err(|error| {
            let at = error.utf8_error().valid_up_to() + 1;
            error!(Invalid, "secret {name}: its value is not UTF-8, at byte {at}; save it as UTF-8, or encode a binary key as text")
        })
    }
}

/// Reads one line without showing it.
async fn prompt(name: &str) -> Result<Vec<u8>> {
    let stdin = std::io::stdin();
    let hiding = "hiding what is typed";
    let mut interrupt = signal(SignalKind::interrupt()).context(hiding)?;
    let original = termios::tcgetattr(&stdin).context(hiding)?;
    let mut hidden = original.clone();
    hidden.local_modes.remove(LocalModes::ECHO);
    termios::tcsetattr(&stdin, OptionalActions::Now, &hidden).context(hiding)?;
    print::note(format_args!("type the value of {name}, then Enter; it is not shown"));
    let reading =
        blocking(|| std::io::stdin().lock().split(b'\n').next().transpose().context("reading the value"));
    let line = tokio::select! {
        line = reading => line,
        _ = interrupt.recv() => Err(error!(Invalid, "interrupted; the secret was not set")),
    };
    let _ = termios::tcsetattr(&stdin, OptionalActions::Now, &original);
    line.map(Option::unwrap_or_default)
}

async fn list(format: Format) -> Result<()> {
    let secrets = reply_of(connect().await?.api().list_secrets(Empty {}).await)?.secrets;
    if format.json {
        let to_json = |secret: &host::Secret| {
            json!({
                "name": secret.name,
                "owner": secret.owner,
                "hosts": secret.hosts,
                "service": print::non_empty(&secret.service),
                "header": print::non_empty(&secret.header),
                "query": print::non_empty(&secret.query),
                "source": secret.source,
                "created": print::timestamp(secret.created_unix_ms),
            })
        };
        print::json(secrets.iter().map(to_json).collect::<Value>());
    } else {
        let rows = secrets.into_iter().map(|s| {
            let header = if s.query.is_empty() { s.header } else { format!("?{}={{}}", s.query) };
            [s.name, s.hosts.join(", "), header, s.source, print::age(s.created_unix_ms), s.service]
        });
        print::table(["NAME", "HOSTS", "HEADER", "SOURCE", "CREATED", "SERVICE"], rows);
    }
    Ok(())
}
