//! Lets a caller bound the memory that a build's trees take together. A build stays on one thread, so the count is
//! the thread's.

use std::cell::RefCell;

use crate::Error;

/// The caller is asked for this much at a time.
const STEP: u64 = 8 << 20;

struct Budget {
    held: u64,
    granted: u64,
    may_hold: Box<dyn FnMut(u64) -> bool>,
}

thread_local! {
    static BUDGET: RefCell<Option<Budget>> = const { RefCell::new(None) };
}

/// Runs `work`. Whenever its trees need more memory than before, `may_hold` is asked about the new total.
pub fn with_memory_budget<T>(may_hold: impl FnMut(u64) -> bool + 'static, work: impl FnOnce() -> T) -> T {
    struct Restore(Option<Budget>);
    impl Drop for Restore {
        fn drop(&mut self) {
            BUDGET.set(self.0.take());
        }
    }
    let _restore =
        Restore(BUDGET.replace(Some(Budget { held: 0, granted: 0, may_hold: Box::new(may_hold) })));
    work()
}

/// What one tree holds of the budget, until it is dropped.
#[derive(Default)]
pub(crate) struct Held(u64);

impl Held {
    pub(crate) fn grow(&mut self, bytes: u64) -> Result<(), Error> {
        BUDGET.with_borrow_mut(|budget| {
            let Some(budget) = budget else { return Ok(()) };
            self.0 += bytes;
            budget.held += bytes;
            if budget.held > budget.granted {
                let wanted = budget.held.next_multiple_of(STEP);
                if !(budget.may_hold)(wanted) {
                    return Err(Error::Image("the image has too many files for this build's memory".into()));
                }
                budget.granted = wanted;
            }
            Ok(())
        })
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        BUDGET.with_borrow_mut(|budget| {
            if let Some(budget) = budget {
                budget.held = budget.held.saturating_sub(self.0);
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tree::{Kind, Meta, Node, Tree};

    #[test]
    fn trees_share_a_budget_and_give_their_part_back() {
        let filled = |files: u32| {
            let mut tree = Tree::new();
            let fifo = || Node { meta: Meta::default(), kind: Kind::Fifo };
            (0..files).try_for_each(|name| tree.insert(name.to_string().as_bytes(), fifo())).map(|()| tree)
        };
        let within_budget = || {
            let first = filled(15_000).unwrap();
            assert!(filled(15_000).is_err());
            drop(first);
            assert!(filled(15_000).is_ok());
        };
        with_memory_budget(|bytes| bytes <= STEP, within_budget);
        assert!(filled(30_000).is_ok());
    }
}
