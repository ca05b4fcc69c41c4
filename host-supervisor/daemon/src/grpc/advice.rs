//! What the operator can type about a refusal. The supervisor adds it, so that every version of the CLI shows it.

use airlock_common::refusal::Refusal;
use airlock_common::units::size;

pub fn advice(refusal: &Refusal) -> String {
    match refusal {
        Refusal::NoSandbox(_) => "; `airlock ls` lists them".into(),
        Refusal::NoCheckpoint(_) => "; `airlock snapshot ls` lists them".into(),
        Refusal::NoForkSource(_) => "; `airlock ls` and `airlock snapshot ls` list them".into(),
        Refusal::NoTemplate(_) => "; `airlock template ls` lists them".into(),
        Refusal::NoTemplateOrImage(_) => {
            "; `airlock template ls` lists them, and an image needs its :TAG".into()
        }
        Refusal::NoSecret(_) => "; `airlock secret ls` lists them, and `airlock secret set` adds one".into(),
        Refusal::NoVolume(_) => {
            "; `airlock volume ls` lists them, and `airlock volume create` makes one".into()
        }
        Refusal::VolumeInUse { .. } => ", or add --force".into(),
        Refusal::NoKey => "; `airlock key ls` lists them".into(),
        Refusal::NoNode(_) => "; `airlock node ls` lists them".into(),
        Refusal::SandboxNameTaken(name) => format!(", or `airlock rm {name}`"),
        Refusal::CheckpointNameTaken(name) => format!(", or `airlock snapshot rm {name}`"),
        Refusal::Paused { id } => format!("; `airlock resume {id}` brings it back"),
        Refusal::InterruptedByPause { id } => {
            format!("; after `airlock resume {id}`, `airlock attach` joins its processes again")
        }
        Refusal::Lost { id, last_checkpoint } => {
            let rollback = |last| format!(", and `airlock rollback {id} {last}` its last checkpoint");
            let or_rollback = last_checkpoint.as_ref().map(rollback).unwrap_or_default();
            format!("; `airlock resume --cold {id}` brings back its files{or_rollback}")
        }
        Refusal::Hung { id } => format!("; wait, or `airlock resume --cold {id}` brings back its files"),
        Refusal::Stalled { .. } => "; free some space, or remove sandboxes and checkpoints".into(),
        Refusal::MemoryUnusable => " (--cold boots from the disk instead, with all its files)".into(),
        Refusal::SizeNeedsColdBoot => "; add --cold".into(),
        Refusal::TooManyCpus { max, .. } => format!("; give --cpus from 1 to {max}"),
        Refusal::SizeOutOfRange { what, min, max, .. } => {
            format!("; give --{what} from {} to {}, such as 512M", size(*min), size(*max))
        }
        Refusal::NoKvm(_) => ", or --backend qemu".into(),
        Refusal::NotAnExport => "; `airlock snapshot export` makes one".into(),
        Refusal::SecretNeedsHosts => ", as in --host api.example.com".into(),
        Refusal::SecretVariableUnset(_) => {
            ", then `airlock shutdown` so that the next command starts a new supervisor".into()
        }
        Refusal::BuildOutOfMemory(_) => "; give a larger --memory".into(),
        Refusal::BuildTimedOut(_) => "; see --timeout".into(),
        Refusal::BuildBlocked(_) => "; see --allow".into(),
        Refusal::QuotaFull(_) => String::new(),
        Refusal::NodeNameTaken(_) | Refusal::NodeKeysDiffer => ", and `airlock restart`".into(),
    }
}
