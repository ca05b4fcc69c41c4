//! The settings of a new sandbox.

use airlock_protocol::host::CreateRequest;

/// What to create. The default is the `base` template with 1 CPU, 512 MiB and an 8 GiB disk.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct SandboxOptions {
    #[doc(hidden)]
    pub request: CreateRequest,
}

impl SandboxOptions {
    /// The template to start from: a name, or an image's reference, which is built on its first use.
    pub fn template(mut self, template: impl Into<String>) -> Self {
        self.request.template = template.into();
        self
    }

    /// A name that works wherever the id does.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.request.name = name.into();
        self
    }

    /// How many CPUs the guest has.
    pub fn cpus(mut self, cpus: u32) -> Self {
        self.request.cpus = cpus;
        self
    }

    /// The guest's memory, in bytes.
    pub fn memory(mut self, bytes: u64) -> Self {
        self.request.memory_bytes = bytes;
        self
    }

    /// The writable disk's size, in bytes. The host stores only what is written.
    pub fn disk(mut self, bytes: u64) -> Self {
        self.request.disk_bytes = bytes;
        self
    }

    /// A variable for every command in the sandbox.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.request.env.insert(name.into(), value.into());
        self
    }

    /// A label, by which `airlock ls` can filter.
    pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.request.labels.insert(key.into(), value.into());
        self
    }

    /// Lets the sandbox reach what the rule names, such as `example.com` or `*.example.com:8443`.
    pub fn allow(mut self, rule: impl Into<String>) -> Self {
        self.request.egress.get_or_insert_default().allow.push(rule.into());
        self
    }

    /// Blocks what the rule names, even if another rule allows it.
    pub fn deny(mut self, rule: impl Into<String>) -> Self {
        self.request.egress.get_or_insert_default().deny.push(rule.into());
        self
    }

    /// Lets the sandbox reach a stored secret's hosts, and puts the secret into its requests there.
    pub fn secret(mut self, name: impl Into<String>) -> Self {
        self.request.egress.get_or_insert_default().secrets.push(name.into());
        self
    }

    /// Removes the sandbox once this much time has passed.
    pub fn ttl(mut self, ttl: std::time::Duration) -> Self {
        self.request.ttl_ms = airlock_common::units::millis(ttl).max(1);
        self
    }

    /// Pauses the sandbox after this long without a request. The next request wakes it.
    pub fn idle_pause(mut self, idle: std::time::Duration) -> Self {
        self.request.idle_pause_ms = airlock_common::units::millis(idle).max(1);
        self
    }

    /// Removes the sandbox when its last handle is dropped, or this process dies.
    pub fn ephemeral(mut self) -> Self {
        self.request.ephemeral = true;
        self
    }
}
