//! A session channel: a shell, a command, or SFTP.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use airlock_client::{Command, ErrorKind, Event, Input, Process, Sandbox};
use airlock_common::error::{Result, error};
use airlock_common::refusal::OLD_AGENT;
use airlock_protocol::SFTP_SERVER;
use russh::server::Msg;
use russh::{Channel, ChannelMsg, ChannelReadHalf, ChannelWriteHalf};
use tokio::sync::oneshot;

pub const SFTP: &str = "sftp";
const STDERR: u32 = 1;
/// ssh itself exits with this when it fails.
const FAILED: u32 = 255;
/// sshd runs a command with the user's shell. The agent puts that in SHELL.
const IN_OWN_SHELL: [&str; 3] = ["/bin/sh", "-c", r#"exec "$SHELL" -c "$0""#];

pub async fn run(sandbox: Sandbox, user: String, channel: Channel<Msg>, left: oneshot::Receiver<()>) {
    let (mut requests, replies) = channel.split();
    let Some(command) = read_command(&mut requests).await else { return };
    let code = match run_command(&sandbox, command.user(user).stdin(), requests, &replies, left).await {
        Ok(None) => return,
        Ok(Some(code)) => code,
        Err(error) => {
            let _ = replies.extended_data_bytes(STDERR, format!("airlock: {error}\r\n")).await;
            FAILED
        }
    };
    let _ = replies.exit_status(code).await;
    let _ = replies.eof().await;
    let _ = replies.close().await;
}

fn rows_and_columns(rows: u32, columns: u32) -> (u16, u16) {
    (rows.try_into().unwrap_or(u16::MAX), columns.try_into().unwrap_or(u16::MAX))
}

/// Reads the requests that set a session up, as far as the one that starts it.
async fn read_command(requests: &mut ChannelReadHalf) -> Option<Command> {
    let mut env = Vec::new();
    let mut terminal = None;
    let command = loop {
        match requests.wait().await? {
            ChannelMsg::RequestPty { term, row_height, col_width, .. } => {
                terminal = Some(rows_and_columns(row_height, col_width));
                env.extend((!term.is_empty()).then(|| ("TERM".into(), term)));
            }
            // Few images have the host's locales, and programs warn of a missing one.
            ChannelMsg::SetEnv { variable_name: name, .. } if name == "LANG" || name.starts_with("LC_") => {}
            ChannelMsg::SetEnv { variable_name, variable_value, .. } => {
                env.push((variable_name, variable_value))
            }
            // With no program, the agent starts the user's login shell.
            ChannelMsg::RequestShell { .. } => break Command::new([""; 0]),
            ChannelMsg::Exec { command, .. } => {
                break Command::new(
                    IN_OWN_SHELL.map(OsStr::new).into_iter().chain([OsStr::from_bytes(&command)]),
                );
            }
            ChannelMsg::RequestSubsystem { name, .. } if name == SFTP => {
                return Some(Command::new([SFTP_SERVER]));
            }
            ChannelMsg::Close => return None,
            _ => {}
        }
    };
    let command = env.iter().fold(command, |command, (name, value)| command.env(name, value));
    Some(terminal.into_iter().fold(command, |command, (rows, columns)| command.terminal(rows, columns)))
}

/// Returns the exit code, or `None` if the client has left first.
async fn run_command(
    sandbox: &Sandbox,
    command: Command,
    requests: ChannelReadHalf,
    replies: &ChannelWriteHalf<Msg>,
    left: oneshot::Receiver<()>,
) -> Result<Option<u32>> {
    let is_sftp = command.request.argv == [SFTP_SERVER.as_bytes()];
    let mut process = sandbox.spawn(command).await.map_err(|error| match error.kind() {
        ErrorKind::CommandNotFound if is_sftp => error!(Refused, "{OLD_AGENT}"),
        _ => error,
    })?;
    let id = process.id().to_owned();
    let mut stdin = process.take_stdin();
    tokio::select! {
        code = send_output(&mut process, replies) => if let Some(code) = code? {
            return Ok(Some(code));
        },
        () = follow_requests(sandbox, &id, &mut stdin, requests) => {}
        _ = left => {}
    }
    // The agent would keep a process that nobody reads, where sshd's closed pipes would end it.
    stdin.into_iter().for_each(Input::close);
    let _ = process.signal(libc::SIGHUP).await;
    Ok(None)
}

async fn send_output(process: &mut Process, replies: &ChannelWriteHalf<Msg>) -> Result<Option<u32>> {
    loop {
        let sent = match process.next_event().await? {
            Event::Stdout(data) => replies.data_bytes(data).await,
            Event::Stderr(data) => replies.extended_data_bytes(STDERR, data).await,
            Event::Exit(exit) => return Ok(Some(exit.code() as u32)),
            _ => Ok(()),
        };
        if sent.is_err() {
            return Ok(None);
        }
    }
}

/// Returns when the client closes the channel.
async fn follow_requests(
    sandbox: &Sandbox,
    process: &str,
    stdin: &mut Option<Input>,
    mut requests: ChannelReadHalf,
) {
    while let Some(request) = requests.wait().await {
        match request {
            ChannelMsg::Data { data } => {
                if let Some(stdin) = stdin {
                    let _ = stdin.send(data).await;
                }
            }
            ChannelMsg::Eof => stdin.take().into_iter().for_each(Input::close),
            ChannelMsg::WindowChange { row_height, col_width, .. } => {
                let (rows, columns) = rows_and_columns(row_height, col_width);
                let _ = sandbox.resize(process, rows, columns).await;
            }
            ChannelMsg::Close => return,
            _ => {}
        }
    }
}
