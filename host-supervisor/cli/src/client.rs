//! Connects the CLI to the supervisor, which it starts from this same binary if none runs.

use std::path::PathBuf;

use airlock_client::internal::Connection;
use airlock_client::{Client, Sandbox};
use airlock_common::error::{Context, Result};
use airlock_common::home::Home;

use crate::exit_code::FAILED;
use crate::print::{self, note};

pub async fn connect() -> Result<Client> {
    let connection = Connection::open_or_start(&Home::from_env()?, own_binary).await?;
    Ok(Client::new(connection, |line| note(line)))
}

pub fn own_binary() -> Result<PathBuf> {
    std::env::current_exe().context("finding the airlock binary")
}

pub async fn open(sandbox: &str) -> Result<Sandbox> {
    Ok(connect().await?.sandbox_unchecked(sandbox))
}

/// Applies `act` to each name, and prints those that succeeded. A failure doesn't stop the rest.
pub async fn for_each<T>(names: Vec<String>, act: impl AsyncFn(&Client, String) -> Result<T>) -> Result<u8> {
    let client = connect().await?;
    let mut code = 0;
    for name in names {
        match act(&client, name.clone()).await {
            Ok(_) => print::line(name),
            Err(error) => {
                note(error);
                code = FAILED;
            }
        }
    }
    Ok(code)
}
