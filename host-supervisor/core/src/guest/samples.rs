//! What a guest has used over time. The health checks fetch these figures anyway, so keeping them wakes nothing.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use airlock_common::locks::lock;
use airlock_common::units;
use airlock_protocol::guest::Stats;

const MAX_SAMPLES: usize = 128;
/// This many of the newest are never merged.
const RECENT_SAMPLES: usize = 60;

/// All but the time and the number of CPUs is the guest's word.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sample {
    pub unix_ms: u64,
    pub cpus: u32,
    /// The share of all its CPUs that was busy since the reading before.
    pub cpu_percent: f32,
    pub memory_used_bytes: u64,
    pub memory_total_bytes: u64,
    pub memory_cached_bytes: u64,
    pub disk_used_bytes: u64,
    pub disk_total_bytes: u64,
}

impl Sample {
    /// Keeps its own time, and the higher of each figure.
    fn with_peaks_of(self, other: Self) -> Self {
        Self {
            unix_ms: self.unix_ms,
            cpus: self.cpus.max(other.cpus),
            cpu_percent: self.cpu_percent.max(other.cpu_percent),
            memory_used_bytes: self.memory_used_bytes.max(other.memory_used_bytes),
            memory_total_bytes: self.memory_total_bytes.max(other.memory_total_bytes),
            memory_cached_bytes: self.memory_cached_bytes.max(other.memory_cached_bytes),
            disk_used_bytes: self.disk_used_bytes.max(other.disk_used_bytes),
            disk_total_bytes: self.disk_total_bytes.max(other.disk_total_bytes),
        }
    }
}

/// Turns the readings of one VM into samples. CPU use is the difference of two, so the first gives none.
pub(crate) struct Meter {
    cpus: u32,
    last: Option<(Instant, u64)>,
}

impl Meter {
    pub fn new(cpus: u32) -> Self {
        Self { cpus, last: None }
    }

    pub fn read(&mut self, stats: &Stats) -> Option<Sample> {
        let (then, cpu_micros) = self.last.replace((Instant::now(), stats.cpu_micros))?;
        let available_micros = then.elapsed().as_micros().max(1) as f64 * f64::from(self.cpus);
        let busy = stats.cpu_micros.saturating_sub(cpu_micros) as f64 / available_micros;
        Some(Sample {
            unix_ms: units::now_ms(),
            cpus: self.cpus,
            cpu_percent: (100.0 * busy).min(100.0) as f32,
            memory_used_bytes: stats.memory_used_bytes,
            memory_total_bytes: stats.memory_total_bytes,
            memory_cached_bytes: stats.memory_cached_bytes,
            disk_used_bytes: stats.disk_used_bytes,
            disk_total_bytes: stats.disk_total_bytes,
        })
    }
}

/// A sandbox's samples, oldest first. They outlast its VMs, but not the supervisor.
#[derive(Clone, Default)]
pub(crate) struct Series(Arc<Mutex<Vec<Sample>>>);

impl Series {
    pub fn samples(&self) -> Vec<Sample> {
        lock(&self.0).clone()
    }

    /// A full series merges the two older samples that cover the least time, and so spans the sandbox's life.
    pub fn push(&self, sample: Sample) {
        let mut samples = lock(&self.0);
        if samples.len() == MAX_SAMPLES {
            let covered_ms = |&at: &usize| samples[at + 2].unix_ms.saturating_sub(samples[at].unix_ms);
            let at = (0..MAX_SAMPLES - RECENT_SAMPLES).min_by_key(covered_ms).unwrap_or(0);
            let next = samples.remove(at + 1);
            samples[at] = samples[at].with_peaks_of(next);
        }
        samples.push(sample);
    }
}

#[test]
fn a_long_series_stays_small_and_even_and_keeps_its_peaks() {
    const COUNT: u64 = 10_000;
    let series = Series::default();
    for unix_ms in 0..COUNT {
        series.push(Sample { unix_ms, memory_used_bytes: u64::from(unix_ms == 777), ..Sample::default() });
    }
    let samples = series.samples();
    let times: Vec<_> = samples.iter().map(|sample| sample.unix_ms).collect();
    assert_eq!((times.len(), times[0]), (MAX_SAMPLES, 0));
    assert!(times[MAX_SAMPLES - RECENT_SAMPLES..].iter().copied().eq(COUNT - RECENT_SAMPLES as u64..COUNT));
    assert!(times.windows(2).all(|pair| (1..COUNT / 25).contains(&(pair[1] - pair[0]))));
    let peaks: Vec<_> = samples.iter().filter(|sample| sample.memory_used_bytes == 1).collect();
    assert!(matches!(peaks[..], [peak] if (777 - COUNT / 25..=777).contains(&peak.unix_ms)));
}

#[test]
fn a_guests_claims_give_a_percentage() {
    let mut meter = Meter::new(2);
    let percents = [0, u64::MAX, 0].map(|cpu_micros| {
        meter.read(&Stats { cpu_micros, ..Stats::default() }).map(|sample| sample.cpu_percent)
    });
    assert_eq!(percents, [None, Some(100.0), Some(0.0)]);
}
