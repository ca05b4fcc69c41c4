//! Keeps an owner within its quota while nodes race, with no lock and no extra round trip.
//!
//! A node checks a write against its mirror, which has every change up to some revision, and may lack later ones.
//! So each write that raises an owner's use also rewrites one of the owner's two markers: one for a *small*
//! raise, of at most a 64th of each limit, and one for a *large* raise. Its transaction then holds only if:
//!
//! - No large raise has come since the mirror's revision.
//! - The last small raise is at most `slack` revisions after it, where `slack` is how many more 64ths would fit.
//!   Each write takes a revision, so no more than that many can be unseen.
//!
//! Far from a limit, writes therefore don't conflict. At it the slack is zero, and they take turns: the loser
//! waits for its mirror, and checks again.

use airlock_common::config::Quota;
use airlock_common::error::Result;
use airlock_core::account::{Resource, Usage};

const STEPS: u64 = 64;

/// A key that must not have changed after a revision.
pub struct Guard {
    pub key: String,
    pub revision: i64,
}

/// What the transaction of a write that was admitted must compare, and the marker that it must rewrite.
pub struct Admission {
    pub guards: [Guard; 2],
    pub marker: String,
}

/// `used` holds every change up to `revision`. Returns `None` for a write that raises nothing that is limited.
pub fn admit(
    owner: &str,
    quota: &Quota,
    used: Usage,
    growth: Usage,
    revision: i64,
) -> Result<Option<Admission>> {
    let mut slack = None::<u64>;
    let mut is_large = false;
    for resource in Resource::ALL.into_iter().filter(|&resource| growth[resource] > 0) {
        let Some(limit) = resource.limit(quota) else { continue };
        let total = used[resource].saturating_add(growth[resource]);
        resource.check(quota, total, growth[resource])?;
        let step = (limit / STEPS).max(1);
        is_large |= growth[resource] > step;
        slack = Some(slack.unwrap_or(u64::MAX).min((limit - total) / step));
    }
    let [small, large] = ["small", "large"].map(|size| format!("raised/{owner}/{size}"));
    Ok(slack.map(|slack| Admission {
        marker: if is_large { large.clone() } else { small.clone() },
        guards: [Guard { key: small, revision: revision + slack as i64 }, Guard { key: large, revision }],
    }))
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Applies writes of `(amount, lag)` as etcd would, each checked against a mirror that lags by so many
    /// revisions. Returns the use after each revision.
    fn run(limit: u64, writes: &[(u64, usize)]) -> Vec<u64> {
        let quota = Quota { secrets: Some(limit), ..Quota::default() };
        let secrets = |amount| Usage::default().with(Resource::Secrets, amount);
        let mut history = vec![0];
        let mut markers = HashMap::<String, i64>::new();
        for &(amount, lag) in writes {
            let seen = (history.len() - 1).saturating_sub(lag);
            let Ok(Some(Admission { guards, marker })) =
                admit("team", &quota, secrets(history[seen]), secrets(amount), seen as i64)
            else {
                continue;
            };
            if guards.iter().all(|guard| markers.get(&guard.key).is_none_or(|&at| at <= guard.revision)) {
                markers.insert(marker, history.len() as i64);
                history.push(history[history.len() - 1] + amount);
            }
        }
        history
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(20), ..Default::default() })]

        #[test]
        fn no_lag_lets_a_limit_be_passed(
            limit in 1..400u64,
            writes in prop::collection::vec((prop_oneof![9 => 1..4u64, 1 => 1..100u64], 0..80usize), 0..300),
        ) {
            prop_assert!(run(limit, &writes).iter().all(|&used| used <= limit));
        }
    }

    #[test]
    fn a_burst_far_from_the_limit_has_no_conflict_and_the_limit_can_be_reached() {
        assert_eq!(run(1024, &[(1, 50); 200]).last(), Some(&200));
        assert_eq!(run(1024, &[(1, 0); 2000]).last(), Some(&1024));
    }
}
