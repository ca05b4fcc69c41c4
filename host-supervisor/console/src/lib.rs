//! The web console, as a thin adapter over the core's `Principal`. It is internal to Airlock.
//!
//! `airlock console` serves it to the operator on loopback, and `airlock serve` to keys' owners at
//! `console.DOMAIN`. The page is the files in `page/`, as they are. Each request passes these in order:
//!
//! | Module | Job |
//! |---|---|
//! | `guard` | Checks Host and Origin, and sets the content policy |
//! | `assets` | Serves the page, to anyone |
//! | `access` | Turns a session into a principal |
//! | `route` | Passes an owner's request to the node that must answer it |
//! | `api`, `terminal` | Answer |
//!
//! There are no cookies, since a browser would send them to a guest's page on another port. The page keeps its
//! session in its origin's storage, and sends it in a header.

mod access;
mod api;
mod app;
mod assets;
mod failure;
mod guard;
mod guest;
mod limits;
mod listen;
mod route;
mod terminal;
mod visitor;

pub use self::access::Operator;
pub use self::listen::{OperatorConsole, for_keys};
#[cfg(fuzzing)]
pub use self::terminal::fuzz_emulator;
