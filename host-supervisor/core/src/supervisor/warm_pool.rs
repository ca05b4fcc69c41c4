//! Keeps spares of the templates that `[pool] warm` names, from the supervisor's start.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use airlock_common::OPERATOR;
use airlock_common::config::Config;
use airlock_common::error::Result;
use airlock_common::progress::Progress;
use airlock_common::refusal::Refusal;
use airlock_vmm::Size;

use super::registry::Supervisor;
use crate::pool::SpareSpec;
use crate::template::{BuildRequest, Payer};

/// The config, a template and its snapshot can all change, and `gc` empties the pool.
const CHECK_INTERVAL: Duration = Duration::from_secs(5);
/// A try may mean a download and a boot.
const RETRY_INTERVAL: Duration = Duration::from_secs(60);

impl Supervisor {
    pub(super) async fn keep_templates_warm(self: Arc<Self>) {
        let mut failures: HashMap<String, (Instant, Config)> = HashMap::new();
        let mut kept = HashMap::new();
        loop {
            if let Ok(config) = Config::load(&self.home) {
                failures.retain(|_, (at, then)| at.elapsed() < RETRY_INTERVAL && *then == config);
                kept.retain(|name, _| config.pool.warm.get(name) > Some(&0));
                for (name, &count) in config.pool.warm.iter().filter(|(_, count)| **count > 0) {
                    if failures.contains_key(name) {
                        continue;
                    }
                    // The others need not wait for this one's build.
                    self.pool.keep_warm(kept.values().cloned().collect());
                    match Box::pin(self.spare_spec(&config, name)).await {
                        Ok(spec) => drop(kept.insert(name.clone(), (spec, count))),
                        Err(error) => {
                            tracing::warn!(template = name, "[pool] warm can't be kept: {error}");
                            kept.remove(name);
                            failures.insert(name.clone(), (Instant::now(), config.clone()));
                        }
                    }
                }
                self.pool.keep_warm(kept.values().cloned().collect());
            }
            tokio::time::sleep(CHECK_INTERVAL).await;
        }
    }

    /// Builds and boots the template, as its first create would. A key's template is named `OWNER/NAME`.
    async fn spare_spec(&self, config: &Config, name: &str) -> Result<SpareSpec> {
        let progress = Progress::silent();
        let vmm = self.launcher.vmm(None, config, &progress).await?;
        let qualified = name.split_once('/');
        let of_a_key = qualified.and_then(|(owner, name)| {
            self.templates.find(owner, name).filter(|template| template.owner == owner)
        });
        let template = match (of_a_key, qualified) {
            (Some(template), _) => template,
            // A key's missing template must not fetch a stranger's image of that name.
            (None, Some((registry, _))) if !registry.contains(['.', ':']) => {
                return Err(Refusal::NoTemplate(name.into()).into_error());
            }
            (None, _) => {
                let wanted = BuildRequest::of_image(OPERATOR, name);
                self.templates.get_or_build(config, &vmm, wanted, Size::default(), &progress).await?
            }
        };
        let _image = self.templates.pin_image(&template.image);
        let _working = self.begin_work().await?;
        self.launcher.fetch_image(&template.image).await?;
        let machine = template.size.machine()?;
        let payer = Payer { owner: &template.owner, reserved: None, is_create: false };
        let boot = self.templates.boot_snapshot(&vmm, &template, machine, payer, &progress).await?;
        Ok(SpareSpec::new(OPERATOR, &template, machine, &vmm, &boot))
    }
}
