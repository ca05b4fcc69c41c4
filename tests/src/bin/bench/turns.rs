//! Interleaves measures, so that a drift in the host's speed affects all.

use std::time::Duration;

use crate::report::timed;

pub type Work<'a> = (&'static str, Box<dyn FnMut() -> Duration + 'a>);

pub fn work<'a, T>(measure: &'static str, run: impl FnMut() -> T + 'a) -> Work<'a> {
    work_after(measure, || (), run)
}

/// The time of `prepare` is not counted.
pub fn work_after<'a, P, T>(
    measure: &'static str,
    mut prepare: impl FnMut() -> P + 'a,
    mut run: impl FnMut() -> T + 'a,
) -> Work<'a> {
    let measured = move || {
        prepare();
        timed(&mut run).0
    };
    (measure, Box::new(measured))
}

/// The first twentieth of the rounds only warms up.
pub fn in_turns(
    mut works: Vec<Work>,
    rounds: usize,
    report: impl Fn(&str, Vec<Duration>) -> f64,
) -> Vec<f64> {
    let mut taken = vec![Vec::new(); works.len()];
    let uncounted = rounds.div_ceil(20);
    for _ in 0..uncounted + rounds {
        works.iter_mut().zip(&mut taken).for_each(|((_, run), taken)| taken.push(run()));
    }
    works
        .iter()
        .zip(taken)
        .map(|((measure, _), mut taken)| report(measure, taken.split_off(uncounted)))
        .collect()
}
