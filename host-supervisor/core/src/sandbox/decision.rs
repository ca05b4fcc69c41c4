//! Decides whether a request is done, needless or refused. Every request passes here, and no I/O happens.

use super::request::Request;
use crate::records::{SandboxRecord, State};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    Running,
    Hung,
    Paused { wakes: bool },
    Lost,
}

/// All that a decision rests on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Status {
    pub phase: Phase,
    pub is_suspended: bool,
    pub is_held: bool,
}

impl Status {
    pub fn new(record: &SandboxRecord, is_hung: bool) -> Self {
        let phase = match record.state {
            State::Running { .. } if is_hung => Phase::Hung,
            State::Running { .. } => Phase::Running,
            State::Paused { wakes, .. } => Phase::Paused { wakes },
            State::Lost { .. } => Phase::Lost,
        };
        Self { phase, is_suspended: record.is_suspended(), is_held: record.is_held }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Do,
    /// The hung VM is ended first.
    KillThenDo,
    /// The request succeeds, and nothing changes.
    Needless,
    Refuse(Reason),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reason {
    NotRunning,
    NotPaused,
}

pub fn decide(status: Status, request: &Request) -> Verdict {
    use Phase::{Hung, Lost, Paused, Running};
    use Verdict::{Do, KillThenDo, Needless, Refuse};
    match *request {
        Request::Wake => match status.phase {
            Running | Hung => Needless,
            Paused { wakes: true } => Do,
            Paused { wakes: false } | Lost => Refuse(Reason::NotRunning),
        },
        Request::Pause { wakes } => match status.phase {
            Running | Hung => Do,
            // A user's pause replaces an idle one, but never the other way round.
            Paused { wakes: true } if !wakes => Do,
            Lost if !wakes => Refuse(Reason::NotRunning),
            Paused { .. } | Lost => Needless,
        },
        Request::Resume(options) => match status.phase {
            Hung if options.cold => KillThenDo,
            Running | Hung if status.is_held && !options.cold => Do,
            Running | Hung => Needless,
            Lost if !options.cold => Refuse(Reason::NotRunning),
            Paused { .. } | Lost => Do,
        },
        Request::Resize(options) => match status.phase {
            Hung if options.cold => KillThenDo,
            Paused { wakes: false } | Lost if !options.cold => Refuse(Reason::NotRunning),
            _ => Do,
        },
        Request::HandOver { may_pause, .. } => match status.phase {
            Running | Hung | Lost if !may_pause => Refuse(Reason::NotPaused),
            _ => Do,
        },
        // A suspended sandbox's expiry is the end of its retention, which no timeout may change.
        Request::SetExpiry { .. } if status.is_suspended => Needless,
        // Such a request waits only while the VM that sent it runs.
        Request::CheckpointFor { .. } => match status.phase {
            Running | Hung => Do,
            Paused { .. } | Lost => Needless,
        },
        Request::Release if status.is_held => Do,
        Request::Release | Request::Barrier => Needless,
        Request::Suspend { .. }
        | Request::Snapshot(_)
        | Request::Rollback { .. }
        | Request::Remove
        | Request::SetEgress(_)
        | Request::SetEgressWithinQuota(_)
        | Request::ReplaceNetwork { .. }
        | Request::SetExpiry { .. }
        | Request::SetRetention { .. }
        | Request::MakeEphemeral
        | Request::RewriteRecord
        | Request::Evict => Do,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::fixtures;
    use crate::launcher::RestoreOptions;
    use crate::snapshot::Snapshot;

    fn verdict(phase: Phase, request: &Request) -> Verdict {
        decide(Status { phase, is_suspended: false, is_held: false }, request)
    }

    fn resume(cold: bool) -> Request {
        Request::Resume(RestoreOptions { cold, ..RestoreOptions::default() })
    }

    fn after(phase: Phase, request: &Request) -> Phase {
        match (verdict(phase, request), request) {
            (
                Verdict::Do | Verdict::KillThenDo,
                Request::Wake | Request::Resume(_) | Request::Rollback { .. },
            ) => Phase::Running,
            (Verdict::Do, &Request::Pause { wakes }) => Phase::Paused { wakes },
            _ => phase,
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_history_breaks_a_promise(events in prop::collection::vec((0..6u8, any::<bool>()), 0..60)) {
            let checkpoint = Snapshot::temporary(fixtures::record("snapshot"), tempfile::tempdir().unwrap()).unwrap();
            let mut phase = Phase::Running;
            let mut held_by_user = false;
            for (event, flag) in events {
                let request = match event {
                    0 => Request::Wake,
                    1 => Request::Pause { wakes: flag },
                    2 => resume(flag),
                    3 => Request::Snapshot(None),
                    4 => Request::Rollback { checkpoint: checkpoint.clone(), options: RestoreOptions::default(), hold: flag },
                    // The VM hangs, or dies.
                    _ => {
                        if matches!(phase, Phase::Running | Phase::Hung) {
                            phase = if flag { Phase::Hung } else { Phase::Lost };
                        }
                        continue;
                    }
                };
                let next = after(phase, &request);
                let has_vm = matches!(next, Phase::Running | Phase::Hung);
                if !matches!(verdict(phase, &request), Verdict::Refuse(_)) {
                    match request {
                        Request::Wake => prop_assert!(has_vm && !held_by_user, "only a resume ends a user's pause"),
                        Request::Resume(_) | Request::Rollback { .. } => held_by_user = false,
                        Request::Pause { wakes } => {
                            prop_assert!(!has_vm);
                            held_by_user |= !wakes;
                        }
                        _ => {}
                    }
                    let repeatable = matches!(request, Request::Snapshot(_) | Request::Rollback { .. })
                        || verdict(next, &request) == Verdict::Needless;
                    prop_assert!(repeatable, "a retry must do no harm");
                }
                if phase == Phase::Lost && next != Phase::Lost || verdict(phase, &request) == Verdict::KillThenDo {
                    let is_asked = matches!(request, Request::Resume(RestoreOptions { cold: true, .. }) | Request::Rollback { .. });
                    prop_assert!(is_asked, "memory is never given up unasked");
                }
                prop_assert_eq!(verdict(next, &Request::Remove), Verdict::Do);
                prop_assert_eq!(after(next, &resume(true)), Phase::Running, "files can always be reached");
                let shutdown = verdict(next, &Request::Pause { wakes: true });
                prop_assert!(!matches!(shutdown, Verdict::Refuse(_)), "nothing blocks a shutdown");
                phase = next;
            }
        }
    }

    #[test]
    fn only_a_drain_moves_a_sandbox_that_is_not_paused() {
        let hand_over = |may_pause| Request::HandOver { to: "b".into(), may_pause };
        for phase in [Phase::Running, Phase::Hung, Phase::Lost] {
            assert_eq!(verdict(phase, &hand_over(false)), Verdict::Refuse(Reason::NotPaused));
            assert_eq!(verdict(phase, &hand_over(true)), Verdict::Do);
        }
        assert_eq!(verdict(Phase::Paused { wakes: false }, &hand_over(false)), Verdict::Do);
    }
}
