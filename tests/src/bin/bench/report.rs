//! Collects figures and verdicts, and prints each as it comes.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

static ROWS: Mutex<Vec<Value>> = Mutex::new(Vec::new());
/// Then stdout is for the JSON, and the table goes to stderr.
pub static WANTS_JSON: AtomicBool = AtomicBool::new(false);

pub fn line(text: impl std::fmt::Display) {
    if WANTS_JSON.load(Relaxed) { eprintln!("{text}") } else { println!("{text}") }
}

fn keep(row: Value) {
    ROWS.lock().unwrap().push(row);
}

pub fn rows() -> Vec<Value> {
    ROWS.lock().unwrap().clone()
}

pub fn heading(benchmark: &str) {
    line(format_args!("\n{benchmark:62}{:>9}{:>9}{:>9}", "p50", "p95", "p99"));
}

pub fn timed<T>(work: impl FnOnce() -> T) -> (Duration, T) {
    let start = Instant::now();
    let result = work();
    (start.elapsed(), result)
}

/// Returns the median.
pub fn samples(measure: &str, unit: &str, values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    let count = values.len();
    let [p50, p95, p99] = [50, 95, 99].map(|percent| values[(count * percent).div_ceil(100) - 1]);
    line(format_args!("  {measure:60}{p50:9.1}{p95:9.1}{p99:9.1} {unit:5} of {count}"));
    keep(json!({"measure": measure, "unit": unit, "samples": count, "p50": p50, "p95": p95, "p99": p99}));
    p50
}

/// Returns the median, in milliseconds.
pub fn times(measure: &str, times: impl IntoIterator<Item = Duration>) -> f64 {
    samples(measure, "ms", times.into_iter().map(|time| time.as_secs_f64() * 1000.0))
}

pub fn figure(measure: &str, unit: &str, value: f64) -> f64 {
    line(format_args!("  {measure:60}{value:9.2}{:18} {unit}", ""));
    keep(json!({"measure": measure, "unit": unit, "value": value}));
    value
}

pub fn at_most(target: &str, value: f64, most: f64) {
    verdict(target, value, "at most", most, value <= most);
}

pub fn at_least(target: &str, value: f64, least: f64) {
    verdict(target, value, "at least", least, value >= least);
}

fn verdict(target: &str, value: f64, relation: &str, bound: f64, is_met: bool) {
    line(format_args!(
        "  {:7}{target:53}{value:9.2}  ({relation} {bound})",
        if is_met { "met" } else { "MISSED" }
    ));
    keep(json!({"target": target, "value": value, "relation": relation, "bound": bound, "met": is_met}));
}

pub fn skipped(what: &str, reason: &str) {
    line(format_args!("  SKIPPED {what}: {reason}"));
    keep(json!({"skipped": what, "reason": reason}));
}

/// The panic's message has gone to stderr.
pub fn failed(benchmark: &str) {
    line(format_args!("  FAILED {benchmark}"));
    keep(json!({"failed": benchmark}));
}
