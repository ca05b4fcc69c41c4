//! Accepts the connection and its channels. What has no method here is refused, such as agent forwarding.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use airlock_client::Sandbox;
use airlock_common::error::{Context, Result};
use airlock_common::ids;
use russh::keys::ssh_key::private::Ed25519Keypair;
use russh::server::{Auth, ChannelOpenHandle, Config, Handler, Msg, Session, run_stream};
use russh::{Channel, ChannelId, Pty};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, oneshot};

use crate::{session, tunnel};

/// This is how long the channels have to hang up on their processes, once the client has gone.
const HANG_UP_DEADLINE: Duration = Duration::from_secs(10);

struct Connection {
    sandbox: Sandbox,
    user: String,
    /// Each session's task holds a clone.
    in_use: mpsc::Sender<()>,
    /// Dropping one tells a session that its client has left, even while unread input holds up its requests.
    sessions: HashMap<ChannelId, oneshot::Sender<()>>,
}

/// Serves on stdin and stdout. Whoever can run this can use the supervisor too, so it asks for no login.
pub async fn serve(sandbox: Sandbox) -> Result<()> {
    let serving = "serving SSH";
    // ssh sends this to its ProxyCommand as it exits.
    let mut hang_up = signal(SignalKind::hangup()).context(serving)?;
    let mut config = Config::default();
    config.keys = vec![Ed25519Keypair::from_seed(&ids::random::<32>()).into()];
    config.inactivity_timeout = None;
    let (in_use, mut unused) = mpsc::channel(1);
    let connection = Connection { sandbox, user: String::new(), in_use, sessions: HashMap::new() };
    let stdio = tokio::io::join(tokio::io::stdin(), tokio::io::stdout());
    let running = run_stream(Arc::new(config), stdio, connection).await.context(serving)?;
    // A client may leave at any moment, and says itself if that was a failure.
    tokio::select! {
        _ = running => {}
        _ = hang_up.recv() => {}
    }
    let _ = tokio::time::timeout(HANG_UP_DEADLINE, unused.recv()).await;
    Ok(())
}

/// Requests are answered here, in their order. Each channel's task gets them too, and does the work.
impl Handler for Connection {
    type Error = russh::Error;

    async fn auth_none(&mut self, user: &str) -> Result<Auth, Self::Error> {
        self.user = user.into();
        Ok(Auth::Accept)
    }

    async fn channel_open_session(
        &mut self,
        channel: Channel<Msg>,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> Result<(), Self::Error> {
        reply.accept().await;
        let in_use = self.in_use.clone();
        let (present, left) = oneshot::channel();
        self.sessions.retain(|_, present| !present.is_closed());
        self.sessions.insert(channel.id(), present);
        let running = session::run(self.sandbox.clone(), self.user.clone(), channel, left);
        tokio::spawn(async move {
            running.await;
            drop(in_use);
        });
        Ok(())
    }

    async fn channel_close(&mut self, channel: ChannelId, _: &mut Session) -> Result<(), Self::Error> {
        self.sessions.remove(&channel);
        Ok(())
    }

    async fn channel_open_direct_tcpip(
        &mut self,
        channel: Channel<Msg>,
        host: &str,
        port: u32,
        _: &str,
        _: u32,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> Result<(), Self::Error> {
        tokio::spawn(tunnel::run(self.sandbox.clone(), host.into(), port, channel, reply));
        Ok(())
    }

    async fn pty_request(
        &mut self,
        channel: ChannelId,
        _: &str,
        _: u32,
        _: u32,
        _: u32,
        _: u32,
        _: &[(Pty, u32)],
        session: &mut Session,
    ) -> Result<(), Self::Error> {
        session.channel_success(channel)
    }

    async fn env_request(
        &mut self,
        channel: ChannelId,
        _: &str,
        _: &str,
        session: &mut Session,
    ) -> Result<(), Self::Error> {
        session.channel_success(channel)
    }

    async fn shell_request(&mut self, channel: ChannelId, session: &mut Session) -> Result<(), Self::Error> {
        session.channel_success(channel)
    }

    async fn exec_request(
        &mut self,
        channel: ChannelId,
        _: &[u8],
        session: &mut Session,
    ) -> Result<(), Self::Error> {
        session.channel_success(channel)
    }

    async fn subsystem_request(
        &mut self,
        channel: ChannelId,
        name: &str,
        session: &mut Session,
    ) -> Result<(), Self::Error> {
        if name == session::SFTP {
            session.channel_success(channel)
        } else {
            session.channel_failure(channel)
        }
    }

    async fn x11_request(
        &mut self,
        channel: ChannelId,
        _: bool,
        _: &str,
        _: &str,
        _: u32,
        session: &mut Session,
    ) -> Result<(), Self::Error> {
        session.channel_failure(channel)
    }
}
