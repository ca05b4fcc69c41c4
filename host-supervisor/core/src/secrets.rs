//! Keeps the gateway's secrets the same as their records.

use std::sync::Arc;

use airlock_common::error::Result;
use airlock_egress::Gateway;
use airlock_egress::secrets::{NewSecret, Secret};

use crate::store::Store;

pub struct Secrets {
    store: Arc<Store>,
    gateway: Arc<Gateway>,
    /// Writers take turns, so that the store and the gateway see changes in one order. Readers never wait.
    writing: tokio::sync::Mutex<()>,
}

impl Secrets {
    pub(crate) fn load(store: Arc<Store>, gateway: Arc<Gateway>) -> Result<Self> {
        gateway.load_secrets(store.all()?)?;
        Ok(Self { store, gateway, writing: Default::default() })
    }

    pub(crate) async fn reload(&self) -> Result<()> {
        let _writing = self.writing.lock().await;
        tokio::task::block_in_place(|| self.gateway.load_secrets(self.store.all()?))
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
        let writing = self.writing.lock().await;
        self.store.put(&secret.record).await?;
        self.gateway.insert_secret(secret.clone());
        drop(writing);
        self.store.sync().map(|()| secret)
    }

    pub async fn remove(&self, owner: &str, name: &str) -> Result<Arc<Secret>> {
        let secret = self.find(owner, name)?;
        let writing = self.writing.lock().await;
        self.store.delete(&secret.record).await?;
        self.gateway.remove_secret(&secret);
        drop(writing);
        self.store.sync().map(|()| secret)
    }
}
