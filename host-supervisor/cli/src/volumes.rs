//! `volume`: data that outlives sandboxes.

use airlock_client::internal::reply_of;
use airlock_common::error::Result;
use airlock_common::units::{self, parse_size};
use airlock_protocol::guest::Empty;
use airlock_protocol::host::{self, CreateVolumeRequest, RemoveVolumeRequest};
use clap::Subcommand;
use serde_json::{Value, json};

use crate::client::{connect, for_each};
use crate::flags::Format;
use crate::print;

#[derive(Subcommand)]
pub enum VolumeAction {
    /// Make an empty volume, which `-v NAME:PATH` mounts
    Create {
        /// The most that it may hold. The host stores only what is written [default: config.toml's, else 10G]
        #[arg(long, value_name = "SIZE", value_parser = parse_size)]
        size: Option<u64>,
        name: String,
    },
    /// List volumes
    #[command(visible_alias = "list")]
    Ls {
        #[command(flatten)]
        format: Format,
    },
    /// Remove volumes, with their files
    Rm {
        /// Also those that sandboxes have mounted
        #[arg(short, long)]
        force: bool,
        /// A name, or the id of any owner's volume
        #[arg(required = true, value_name = "VOLUME")]
        volumes: Vec<String>,
    },
}

pub async fn manage(action: VolumeAction) -> Result<u8> {
    match action {
        VolumeAction::Create { size, name } => {
            let request = CreateVolumeRequest { name, size_bytes: size.unwrap_or(0) };
            print::line(reply_of(connect().await?.api().create_volume(request).await)?.name);
        }
        VolumeAction::Ls { format } => list(format).await?,
        VolumeAction::Rm { force, volumes } => {
            return for_each(volumes, async |client, volume| {
                reply_of(client.api().remove_volume(RemoveVolumeRequest { volume, force }).await)
            })
            .await;
        }
    }
    Ok(0)
}

async fn list(format: Format) -> Result<()> {
    let volumes = reply_of(connect().await?.api().list_volumes(Empty {}).await)?.volumes;
    if format.json {
        let to_json = |volume: &host::Volume| {
            json!({
                "id": volume.id,
                "name": volume.name,
                "owner": volume.owner,
                "size_bytes": volume.size_bytes,
                "used_bytes": volume.used_bytes,
                "node": print::non_empty(&volume.node),
                "created": print::timestamp(volume.created_unix_ms),
            })
        };
        print::json(volumes.iter().map(to_json).collect::<Value>());
    } else {
        let rows = volumes.into_iter().map(|v| {
            let used = v.used_bytes.map_or("-".into(), units::size);
            [v.id, v.name, v.owner, used, units::size(v.size_bytes), print::age(v.created_unix_ms), v.node]
        });
        print::table(["ID", "NAME", "OWNER", "USED", "SIZE", "CREATED", "NODE"], rows);
    }
    Ok(())
}
