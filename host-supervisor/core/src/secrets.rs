//! Keeps the gateway's secrets the same as their records.

use std::sync::Arc;

use airlock_common::OPERATOR;
use airlock_common::config::Config;
use airlock_common::error::Result;
use airlock_common::home::Home;
use airlock_common::locks::KeyedLocks;
use airlock_egress::Gateway;
use airlock_egress::secrets::{NewSecret, Secret};

use crate::account::{Ledger, Meter, Resource};
use crate::store::{Reloads, Store};

pub struct Secrets {
    home: Home,
    store: Arc<Store>,
    gateway: Arc<Gateway>,
    ledger: Ledger,
    /// The writers of one secret take turns, so that the store and the gateway see its changes in one order.
    writers: KeyedLocks,
    reloads: Reloads,
}

impl Meter for Secrets {
    fn measure(&self, owner: &str, resource: Resource) -> u64 {
        match resource {
            Resource::Secrets => {
                self.list().iter().filter(|secret| secret.record.owner == owner).count() as u64
            }
            _ => 0,
        }
    }
}

impl Secrets {
    pub(crate) fn load(
        home: &Home,
        store: Arc<Store>,
        gateway: Arc<Gateway>,
        ledger: &Ledger,
    ) -> Result<Arc<Self>> {
        gateway.load_secrets(store.all()?)?;
        let secrets = Arc::new(Self {
            home: home.clone(),
            store,
            gateway,
            ledger: ledger.clone(),
            writers: KeyedLocks::default(),
            reloads: Reloads::default(),
        });
        ledger.add_meter(&secrets);
        Ok(secrets)
    }

    pub(crate) fn reload(&self) -> Result<()> {
        self.reloads.run(|| self.gateway.load_secrets(self.store.all()?))
    }

    pub fn list(&self) -> Vec<Arc<Secret>> {
        self.gateway.secrets.list()
    }

    pub fn find(&self, owner: &str, name: &str) -> Result<Arc<Secret>> {
        self.gateway.secrets.find(owner, name)
    }

    /// Adds or replaces a secret. It applies from the next request of every sandbox that has it.
    pub async fn set(&self, new: NewSecret) -> Result<Arc<Secret>> {
        let secret = self.gateway.secrets.prepare(new).await?;
        let record = &secret.record;
        let _writing = self.writers.lock(&record.id, || {}).await;
        let is_charged = record.owner != OPERATOR && self.find(&record.owner, &record.name).is_err();
        let reserve = || self.ledger.reserve(&Config::load(&self.home)?, &record.owner, Resource::Secrets, 1);
        let room = is_charged.then(reserve).transpose()?;
        self.store.put(record).await?;
        self.apply(&secret, || self.gateway.insert_secret(secret.clone()))?;
        drop(room);
        self.store.sync().map(|()| secret)
    }

    pub async fn remove(&self, owner: &str, name: &str) -> Result<Arc<Secret>> {
        let secret = self.find(owner, name)?;
        let _writing = self.writers.lock(&secret.record.id, || {}).await;
        self.store.delete(&secret.record).await?;
        self.apply(&secret, || self.gateway.remove_secret(&secret))?;
        self.store.sync().map(|()| secret)
    }

    /// Shows the gateway a change that has been stored. In a cluster, another node may have made a later one.
    fn apply(&self, secret: &Secret, change: impl FnOnce()) -> Result<()> {
        if self.store.is_shared(&secret.record) {
            return self.reload();
        }
        let _no_reload = self.reloads.exclude();
        change();
        Ok(())
    }
}
