//! Resolves paths for a request, since the supervisor has another working folder and environment.

use airlock_protocol::image_source;

/// Makes the path absolute in a reference to a local image.
pub fn absolute_reference(reference: &str) -> String {
    image_source::anchor_reference(reference, &std::env::current_dir().unwrap_or_default())
}

/// Returns the path of this user's Docker `config.json`, or no bytes if it is unknown.
pub fn docker_config() -> Vec<u8> {
    image_source::docker_config().unwrap_or_default().into_os_string().into_encoded_bytes()
}
