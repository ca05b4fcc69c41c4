//! A local port forward, to a port on the guest's loopback.

use airlock_client::Sandbox;
use airlock_common::job::{Item, Job};
use airlock_protocol::guest::work;
use russh::server::{ChannelOpenHandle, Msg};
use russh::{Channel, ChannelMsg, ChannelOpenFailure};

const LOOPBACK: [&str; 4] = ["localhost", "127.0.0.1", "::1", "0.0.0.0"];

pub async fn run(sandbox: Sandbox, host: String, port: u32, channel: Channel<Msg>, reply: ChannelOpenHandle) {
    if !LOOPBACK.contains(&host.to_lowercase().as_str()) {
        return reply.reject(ChannelOpenFailure::AdministrativelyProhibited).await;
    }
    let Ok((mut job, mut input)) = sandbox.start(work::Kind::Connect(port)).await.and_then(Job::with_input)
    else {
        return reply.reject(ChannelOpenFailure::ConnectFailed).await;
    };
    reply.accept().await;
    let (mut from_client, to_client) = channel.split();
    let upstream = async {
        loop {
            match from_client.wait().await {
                Some(ChannelMsg::Data { data }) => drop(input.send(data).await),
                Some(ChannelMsg::Eof) => break input.close(),
                Some(ChannelMsg::Close) | None => return drop(input.flush().await),
                Some(_) => {}
            }
        }
        while !matches!(from_client.wait().await, Some(ChannelMsg::Close) | None) {}
    };
    let downstream = async {
        loop {
            match job.next().await {
                Ok(Item::Output(output)) => to_client.data_bytes(output.data).await?,
                Ok(Item::OutputEnd) => to_client.eof().await?,
                Ok(Item::Done(_)) | Err(_) => return to_client.close().await,
            }
        }
    };
    tokio::select! {
        () = upstream => {}
        _ = downstream => {}
    }
}
