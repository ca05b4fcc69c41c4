//! Makes calls idempotent: a call that the host resends after a dropped link gets its first reply.

use std::collections::VecDeque;
use std::sync::{Mutex, PoisonError};

use airlock_protocol::guest::Reply;
use tokio::sync::watch;

const MAX_CACHED_REPLIES: usize = 1024;

#[derive(Default)]
pub struct ReplyCache(Mutex<VecDeque<(String, watch::Receiver<Option<Reply>>)>>);

impl ReplyCache {
    /// The work runs in its own task, so that a dropped link doesn't cancel it.
    pub async fn run_once(
        &self,
        id: String,
        work: impl Future<Output = Reply> + Send + 'static,
    ) -> Option<Reply> {
        let mut reply = {
            let mut recent = self.0.lock().unwrap_or_else(PoisonError::into_inner);
            if let Some((_, reply)) = recent.iter().find(|(cached_id, _)| !id.is_empty() && *cached_id == id)
            {
                reply.clone()
            } else {
                let (sender, reply) = watch::channel(None);
                tokio::spawn(async move { sender.send_replace(Some(work.await)) });
                if recent.len() == MAX_CACHED_REPLIES {
                    recent.pop_front();
                }
                recent.push_back((id, reply.clone()));
                reply
            }
        };
        reply.wait_for(Option::is_some).await.ok()?.clone()
    }
}

#[tokio::test]
async fn a_repeated_id_gets_the_first_reply() {
    let cache = ReplyCache::default();
    let first = cache.run_once("a".into(), async { Reply::default() }).await;
    assert_eq!(first, Some(Reply::default()));
    assert_eq!(cache.run_once("a".into(), async { unreachable!() }).await, first);
}
