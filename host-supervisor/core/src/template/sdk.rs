//! Where a build through E2B's SDKs differs from a Dockerfile's: its shell, and what it inherits and passes on.

use std::time::Duration;

use airlock_common::units;
use airlock_image::Dockerfile;
use airlock_vmm::Size;

use crate::records::{TemplateRecord, WarmStart};

const LOGIN_SHELL: &str = include_str!("login_shell.sh");
const READY_TIMEOUT: Duration = Duration::from_secs(600);

/// Returns the arguments that run a script as `bash -l -c` does, or as `sh -c` does in an image with no bash.
pub fn in_login_shell(script: &str) -> Vec<String> {
    ["/bin/sh", "-c", LOGIN_SHELL, script].map(String::from).into()
}

/// The disk that an SDK asks for is a minimum.
pub fn inherited_size(own: Size, parent: Size) -> Size {
    Size { disk_bytes: own.disk_bytes.max(parent.disk_bytes), ..own.or(parent) }
}

#[derive(Default)]
pub struct SdkBuild {
    /// The template that the recipe's `FROM` stands for, which may be any built-in one or have a tag.
    pub parent: Option<String>,
    /// This recipe is built instead if a `RUN` on line 0 fails. A failure is never cached, so the next build tries
    /// that step again.
    pub fallback: Option<Dockerfile>,
    /// If not, the recipe's last folder is dropped, and each command starts in its user's home.
    pub has_workdir: bool,
}

impl SdkBuild {
    /// Completes the record that a Dockerfile's build would have given.
    pub(super) fn finish(
        &self,
        template: &mut TemplateRecord,
        parent: Option<&TemplateRecord>,
        drops_variables: bool,
    ) {
        if !self.has_workdir {
            template.config.workdir.clear();
        }
        let inherited = parent.and_then(|parent| {
            let warm = parent.warm.clone()?;
            Some(WarmStart { context: warm.context.or_else(|| Some(parent.config.clone())), ..warm })
        });
        template.warm = match template.warm.take() {
            None => inherited,
            Some(own) => Some(WarmStart {
                timeout_ms: units::millis(READY_TIMEOUT),
                login_shell: true,
                context: Some(template.config.clone()),
                // A new start command replaces the parent's, but may need a service such as dockerd.
                service: inherited
                    .and_then(|warm| if warm.restarts { Some(Box::new(warm)) } else { warm.service }),
                ..own
            }),
        };
        if let Some(parent) = parent {
            template.size = inherited_size(template.size, parent.size);
            template.startup = parent.startup.clone();
        }
        template.build_env = Some(template.config.env.clone());
        if drops_variables {
            template.config.env.clear();
        }
    }
}
