//! Keeps a client from a supervisor that would ignore part of its request. Older clients always work.

use tonic::{Request, Status};

/// This is raised whenever a request gains a field. A method that an older supervisor lacks fails by itself.
const LEVEL: u32 = 2;
const HEADER: &str = "airlock-api-level";

/// Only a request that uses a newer field asks for its level, so that all others work with any supervisor.
pub fn request<T>(message: T, level: Option<u32>) -> Request<T> {
    let mut request = Request::new(message);
    if let Some(level) = level {
        request.metadata_mut().insert(HEADER, level.into());
    }
    request
}

pub fn declare(mut request: Request<()>) -> Result<Request<()>, Status> {
    if !request.metadata().contains_key(HEADER) {
        request.metadata_mut().insert(HEADER, 1.into());
    }
    Ok(request)
}

pub fn check(request: Request<()>) -> Result<Request<()>, Status> {
    let level = request.metadata().get(HEADER).and_then(|level| level.to_str().ok()?.parse().ok());
    if level.is_some_and(|level: u32| level > LEVEL) {
        return Err(Status::failed_precondition(concat!(
            "the supervisor, version ",
            env!("CARGO_PKG_VERSION"),
            ", is older than this client; `airlock restart` replaces it, and sandboxes keep running"
        )));
    }
    Ok(request)
}
