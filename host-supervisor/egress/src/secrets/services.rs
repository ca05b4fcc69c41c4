//! The presets of `secret set --for`.

use airlock_common::error::{Result, error};

use super::place::{DEFAULT_HEADER, Spec};

pub struct Service {
    pub name: &'static str,
    pub hosts: &'static [&'static str],
    /// The service's clients read their key from these.
    pub variables: &'static [&'static str],
    /// The first is used, unless the guest put the placeholder in another of them.
    pub places: &'static [Spec<'static>],
    /// Git over HTTPS takes the value only as a password, which is this user's.
    pub git_user: Option<&'static str>,
}

const BEARER: Spec = Spec::Header(DEFAULT_HEADER);

const SERVICES: [Service; 8] = [
    Service {
        name: "anthropic",
        hosts: &["api.anthropic.com"],
        variables: &["ANTHROPIC_API_KEY"],
        places: &[Spec::Header("X-Api-Key: {}")],
        git_user: None,
    },
    Service {
        name: "anthropic-oauth",
        hosts: &["api.anthropic.com"],
        variables: &["CLAUDE_CODE_OAUTH_TOKEN"],
        places: &[BEARER],
        git_user: None,
    },
    Service {
        name: "openai",
        hosts: &["api.openai.com"],
        variables: &["OPENAI_API_KEY"],
        places: &[BEARER],
        git_user: None,
    },
    Service {
        name: "gemini",
        hosts: &["generativelanguage.googleapis.com"],
        variables: &["GEMINI_API_KEY"],
        // The bearer token is for its OpenAI-compatible routes.
        places: &[Spec::Header("X-Goog-Api-Key: {}"), Spec::Query("key"), BEARER],
        git_user: None,
    },
    Service {
        name: "github",
        hosts: &["api.github.com", "github.com", "uploads.github.com"],
        variables: &["GH_TOKEN", "GITHUB_TOKEN", "GH_ENTERPRISE_TOKEN"],
        places: &[BEARER],
        git_user: Some("x-access-token"),
    },
    Service {
        name: "gitlab",
        hosts: &["gitlab.com"],
        variables: &["GITLAB_TOKEN"],
        places: &[BEARER, Spec::Header("Private-Token: {}")],
        git_user: Some("oauth2"),
    },
    Service {
        name: "huggingface",
        hosts: &["huggingface.co", "router.huggingface.co"],
        variables: &["HF_TOKEN"],
        places: &[BEARER],
        git_user: Some("hf_user"),
    },
    Service {
        name: "aws",
        hosts: &["*.amazonaws.com"],
        variables: &["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"],
        places: &[Spec::Signature],
        git_user: None,
    },
];

pub fn find(name: &str) -> Result<&'static Service> {
    SERVICES.iter().find(|service| service.name.eq_ignore_ascii_case(name)).ok_or_else(|| {
        let known = SERVICES.map(|service| service.name).join(", ");
        error!(Invalid, "no service {name:?}; choose from {known}, or give its hosts and header instead")
    })
}

/// The path decides, since a self-hosted server has git and the API on one host.
pub fn is_git_path(path: &str) -> bool {
    ["/info/refs", "/git-upload-pack", "/git-receive-pack"].iter().any(|end| path.ends_with(end))
        || ["/info/lfs/", "/gitlab-lfs/"].iter().any(|part| path.contains(part))
}
