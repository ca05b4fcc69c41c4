//! The page's files, which are part of the binary.

use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};

use crate::failure::Failure;

/// The build script lists them, by their paths under `page/`.
const FILES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/page.rs"));

/// Returns a file's name and contents.
pub fn find(path: &str) -> Option<(&'static str, &'static str)> {
    let path = if path == "/" { "/index.html" } else { path };
    FILES.iter().copied().find(|(name, _)| *name == path)
}

pub fn serve(path: &str) -> Response {
    let Some((name, contents)) = find(path) else {
        return Failure::new(StatusCode::NOT_FOUND, "the console has no such page; it starts at /")
            .into_response();
    };
    let kind = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    ([(CONTENT_TYPE, kind)], contents).into_response()
}
